"""Whether a reply comes to the same result as an answer. math-verify finds and compares the two."""

import logging
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from support.errors import UserError
from support.reward.answers import as_text, without_reasoning
from support.reward.worker import Worker

SECONDS, MEGABYTES = 5, 1000  # for one comparison. A reply that takes more, as 9^9^9^9, is wrong.


def _as_one_number(found: Any) -> str:
    """Digits that name something are no sum to work out. Each name gets a number of its own."""
    name = regex.sub(r"(?<=\d:\d\d):00$|(?<!\d)0(?=\d(?!\d))", "", found[0])  # 07:15:00 is 7:15
    return "1" + "".join(f"{ord(sign):03}" for sign in name.replace("T", " "))


def _as_one_fraction(found: Any) -> str:
    whole, top, bottom = map(int, found.groups())
    if top >= bottom:
        return found[0]
    return (r"\frac{%d}{%d}" if "frac" in found[0] else "%d/%d") % (whole * bottom + top, bottom)


_TIME = r"\d\d?(?::[0-5]\d){1,2}(?!\d)"
_ALONE = r"(?<![a-zA-Z\d.^_/)}+]|\\[a-z]+ |[^\s(\[{$=]-)"  # it is not the end of a longer formula
# Spellings that math-verify misses or misreads.
_RESPELLED: list[tuple[str, Any]] = [
    ("\N{MINUS SIGN}", "-"),
    (r"(?<=\d)\{,\}(?=\d{3})", ""),  # 14{,}300
    (r"-\\?[$€£](?=\d)", "-"),  # -$12
    (r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d\d?\b", lambda found: f"{Decimal(found[0]):f}"),  # 4.5e-2
    (" ?([¼-¾⅐-⅞])", lambda found: " " + unicodedata.normalize("NFKC", found[1])),
    ("\N{FRACTION SLASH}", "/"),
    (  # 2024-03-02, 3/2/2024, 1.2.3 and (555) 123-4567, but not 3-2 \sqrt{2}
        rf"{_ALONE}(?:\(\d+\) ?)?\d++(?:(?:-\d++)++|([/.:])\d++(?:\1\d++)++)(?:[ T]{_TIME})?+"
        r"(?![.,]\d|[a-zA-Z^_/!]| ?(?:\\[a-z]|\(\w\W|\*[^*])| [b-z]\b)"
        rf"|(?<![\d:]){_TIME}",
        _as_one_number,
    ),
    (  # 2 1/2
        _ALONE
        + r"(?<!\d,)(\d{1,9})(?| (\d{1,9})/(\d{1,9})(?!\.?\d)| ?\\frac\{(\d{1,9})\}\{(\d{1,9})\})",
        _as_one_fraction,
    ),
    # It finds a number only behind a space, which Chinese, <answer>7 and Total:7 do not have.
    (r"(?:(?<=[>~≈\"“\u3000-\uffef])|(?<=[a-z]:))(?=-?\d)", " "),
    (r"(?<=[a-z]{2} )\((-?[\d.]+)\)", r"\1"),  # nor does (7)
    (r"(?<=\d ?[-+*] ?\d+)(?:,? which (?:is|equals)| equals)(?= -?\$?\d)", " ="),  # 9 * 2 equals 18
    # It prefers any number near the word "answer", as in "To answer this, take 3 ...".
    (r"(?i)answer(?!\W{0,3}(?:is\b|[:>=]))", "reply"),
]
_MARKED = regex.compile(r"####[ \t]*(?!\d+\.\s+\w)([-$\\.(\d].*)")  # GSM8K's mark, not a heading
_OPERATION = regex.compile(r"\\div|÷|gcd|lcm|binom|choose|\\det|vmatrix")
_DIVISION = regex.compile(r"\d[ )]*/[ (]*\d|\\frac\{-?\d")
# LaTeX that is marked as such, several lines, a word, or a number with a unit of one letter.
_NOT_BARE = regex.compile(
    r"(?<!\\)\$|\\boxed|\\[(\[]|\n|[\u3000-\uffef]|(?<!\S)[<*]*[^\W\d_]{2}(?! [-+] )"
    r"|^[-\d.,]+ [mgshL](?:\^\d|/[sh])?\.?$"
)


def has_result(answer: Any) -> bool:
    """Whether it holds a number or a formula, and not words alone."""
    text = without_reasoning(as_text(answer))
    return not isinstance(answer, dict) and bool(regex.search(r"[\d\\$+^=]|\s-\s", text))


def same_result(reply: str, answer: Any) -> bool:
    if not (reply.strip() and has_result(answer)):
        return False
    if isinstance(answer, list):
        answer = ", ".join(map(as_text, answer))
        reply = regex.sub(r"^\s*\[(.*)\]\s*$", r"\1", reply)  # else [1, 7] would be an interval
    reply, wanted = _prepared(reply), _prepared(without_reasoning(answer))
    # Decimals are compared to six places, behind any zeros that a small answer starts with.
    zeros = max(map(len, regex.findall(r"(?<!\d)0?\.(0+)[1-9]", wanted)), default=0)
    return bool(_WORKER(reply, wanted, 6 + zeros, seconds=SECONDS, megabytes=MEGABYTES))


def _prepared(text: str) -> str:
    if "\\boxed" not in text:
        text = (_MARKED.findall(text) or [text])[-1]
    for pattern, replacement in _RESPELLED:
        text = regex.sub(pattern, replacement, text)
    # LaTeX that stands alone, as a data set's answers do, is read whole only if it is marked.
    outside = regex.sub(r"\\(?:text\w*|mbox)\{[^{}]*\}|\\\\", "", text.strip())
    return text if _NOT_BARE.search(outside) else f"\\boxed{{{text.strip().rstrip('.')}}}"


def _load() -> None:
    """The first comparison builds the parser, which is not to count against a reply."""
    logging.disable()
    try:
        _compare(r"$\frac{x}{2}$", "$0.5x$", 6)
    except ImportError:
        raise UserError("math-verify does not start. Run: pip install math-verify") from None


def _compare(reply: str, answer: str, decimals: int) -> bool:
    from math_verify import parse, verify

    # Each is [a SymPy expression, its text]. A text that could not be read equals only itself.
    ours, theirs = (parse(text, parsing_timeout=0) for text in (reply, answer))
    if not verify(theirs, ours, float_rounding=decimals, timeout_seconds=None):
        return False
    # Of 47 * 86 = 4042, only the last side is the result.
    text, wanted = (str(each[-1]).rpartition("=")[2] for each in (ours, theirs))
    if sorted(regex.findall(r"\d+", text)) == sorted(regex.findall(r"\d+", wanted)):
        return True  # the answer itself may leave 2^{100} as it is
    with suppress(Exception):  # SymPy may raise anything on what a model writes
        return not _is_unfinished(ours[0], text)
    return False


def _is_unfinished(result: Any, text: str) -> bool:
    """Whether arithmetic is left to do, as in 47 * 86, 84/2 or 5!, but not in 3/4 or 2 sqrt(3)."""
    from sympy import And, Equality, Expr, preorder_traversal

    if isinstance(result, And):  # a chain of equations
        result = result._unsorted_args[-1]
    if isinstance(result, Equality):
        result = result.rhs
    # The parser has done these by itself, so only the text shows them.
    is_whole = isinstance(result, Expr) and result.doit().is_Integer
    if _OPERATION.search(text) or (is_whole and _DIVISION.search(text)):
        return True
    parts = [*result] if result.is_Matrix else [result]
    return any(_is_a_step(each) for each in preorder_traversal(parts) if isinstance(each, Expr))


def _is_a_step(part: Any) -> bool:
    if _is_numeral(part):
        return False
    if part.is_Add or part.is_Mul:  # as in 3 + 4 + x
        numerals = [each for each in part.args if _is_numeral(each)]
        if len(numerals) > 1 and not _is_numeral(part.func(*numerals, evaluate=False)):
            return True
    return bool(part.is_number and part.doit().expand().is_Number)


def _is_numeral(part: Any) -> bool:
    """One number, perhaps with a sign, a denominator, a power of ten or a percent sign."""
    from sympy import UnevaluatedExpr  # the 1/100 of a percent sign

    if part.is_Pow:
        return part.base.is_Integer and part.exp.is_Integer and (part.exp == -1 or part.base == 10)
    if part.is_Mul:
        numbers = [each for each in part.args if each.is_Number or each.is_Mul]
        return all(map(_is_numeral, part.args)) and sum(each not in (1, -1) for each in numbers) < 2
    return part.is_Number or isinstance(part, UnevaluatedExpr)


_WORKER = Worker(_compare, prepare=_load)
