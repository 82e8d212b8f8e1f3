"""Writes a spreadsheet's value as its number format shows it (ECMA-376, part 1, 18.8.31).

A workbook does not say which language its owner's computer has, so numbers get a decimal point and
months their English names. Spaces that only align a column are left out.
"""

import operator
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|e[-+]|([ymdhs])\1*|.', re.I | re.S)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)]")
_CONDITION = re.compile(r"\[(<>|[<>]=?|=)(-?[\d.]+)]")
_LOCALE = re.compile(r"\[\$([^-]*)(?:-(.*))?]")
_ENGLISH = re.compile(r"0*[0-9a-f]{0,2}09|en(-[a-z]+)?")
_COMPARE = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_DIGITS = ("0", "#", "?")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)


class FormatError(ValueError):
    """We cannot tell what the format shows."""


class _Section(NamedTuple):
    tokens: list[str]  # a code in lower case, or literal text behind a "
    condition: tuple[str, float] | None
    locale: str


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[_Section]:
    """The parts for positive numbers, negative numbers, zero and text."""
    if len(code) > 255:  # Excel's own limit
        raise FormatError
    sections = [_Section([], None, "")]
    for found in _TOKEN.finditer(code):
        text, token, last = found[0], found[0].lower(), sections[-1]
        if token == ";":
            sections.append(_Section([], None, ""))
        elif condition := _CONDITION.fullmatch(token):
            sections[-1] = last._replace(condition=(condition[1], float(condition[2])))
        elif locale := _LOCALE.fullmatch(text):
            last.tokens.append('"' + locale[1])  # a currency
            sections[-1] = last._replace(locale=(locale[2] or "").lower())
        elif token[0] in '"\\':
            last.tokens.append('"' + (text[1:-1] if token[0] == '"' else text[1:]))
        elif token[0] not in "_*" and not _COLOUR.fullmatch(token):
            is_code = token.isascii() and (token[0].isalpha() or token[0] in "0#?.,%/@[")
            last.tokens.append(token if is_code else '"' + text)
    return sections


def general(number: float) -> str:
    """With all of the 15 digits that Excel keeps, however narrow the column is."""
    if isinstance(number, int):
        return str(number)
    text = f"{number:.15G}"
    return f"{Decimal(text):f}" if 1e-9 <= abs(number) < 1e21 else text


def _is_for_text(section: _Section) -> bool:
    return "@" in section.tokens and all(token[0] in '"@' for token in section.tokens)


def shown_text(text: str, code: str) -> str:
    if "@" not in code or not _is_for_text(section := _sections(code)[-1]):
        return text
    return "".join(text if token == "@" else token[1:] for token in section.tokens)


def shown_number(number: float, code: str, epoch: datetime) -> str:
    """`epoch` is the workbook's day 0."""
    sections = [each for each in _sections(code)[:3] if not _is_for_text(each)]
    if not sections:
        return general(number)
    section = _section_for(number, sections)
    codes = [token for token in section.tokens if token[0] != '"']
    if any(token.lstrip("[")[:1] in tuple("ymdhs") for token in codes):
        return _date(number, section, epoch).strip()
    if codes == ["general"]:
        texts = [general(abs(number)) if t == "general" else t[1:] for t in section.tokens]
        text, is_zero = "".join(texts), not number
    else:
        text, is_zero = _number(Decimal(general(abs(number))), list(section.tokens))
    return "-" * (number < 0 and len(sections) == 1 and not is_zero) + text.strip()


def _section_for(number: float, sections: list[_Section]) -> _Section:
    if not any(section.condition for section in sections):
        place = 1 if number < 0 else 2 if number == 0 else 0
        return sections[place if place < len(sections) else 0]
    for section in sections if number >= 0 else ():  # programs differ on where a minus then goes
        sign, limit = section.condition or (">=", 0 if section is sections[-1] else float("inf"))
        if getattr(operator, _COMPARE[sign])(number, limit):
            return section
    raise FormatError


def _number(number: Decimal, tokens: list[str]) -> tuple[str, bool]:
    """The text without a sign, and whether it was rounded to zero."""
    shape = "".join("0" if t in _DIGITS else t[0] for t in tokens)  # one character for each token
    parts = re.fullmatch(r'([0,"%]*)(\.[0,"%]*)?(e0+["%]*)?', shape)
    if not parts or "e" in tokens:  # such as a fraction
        raise FormatError
    point, end = parts.end(1), len(shape) - len(parts[3] or "")
    whole, decimals, powers = (
        [place for place in range(start, stop) if shape[place] == "0"]
        for start, stop in ((0, point), (point, end), (end, len(shape)))
    )
    thousands = sum(map(len, re.findall(r"(?<=0),+(?![,0])", shape)))  # each divides by 1,000
    number = number.scaleb(2 * shape.count("%") - 3 * thousands)
    step = Decimal(1).scaleb(-len(decimals))
    texts = [t[1:] if t[0] == '"' else "" if t == "," else t for t in tokens]
    if powers:
        if len(whole) != 1:
            raise FormatError
        rounded = Context(prec=len(decimals) + 1, rounding=ROUND_HALF_UP).plus(number)
        power = rounded.adjusted() if number else 0
        number, texts[end] = rounded.scaleb(-power), "E-" if power < 0 else "E+"
        texts[end] = texts[end].removesuffix("+" if tokens[end] == "e-" else "")
        _fill(texts, powers, str(abs(power)))
    number = number.quantize(step, context=_EXACT)
    before, _, after = f"{number:f}".partition(".")
    before, after = before.lstrip("0"), after.rstrip("0")
    for index, place in enumerate(decimals):
        texts[place] = after[index : index + 1] or "0" * (tokens[place] == "0")
    if re.search("0,+0", shape[:point]):
        if '"' in shape[whole[0] : whole[-1]]:
            raise FormatError
        padded = before.zfill(sum(tokens[place] == "0" for place in whole))
        texts[whole[0] : whole[-1] + 1] = [re.sub(r"\B(?=(\d{3})+$)", ",", padded)]
    elif whole:
        _fill(texts, whole, before)
    elif parts[2]:
        texts[point] = before + "."
    return "".join(texts), not number and bool(whole or decimals)


def _fill(texts: list[str], places: list[int], digits: str) -> None:
    """From the right, a digit to a place. The first place takes all that are left."""
    for place in reversed(places):
        taken = digits if place == places[0] else digits[-1:]
        texts[place], digits = taken or "0" * (texts[place] == "0"), digits[:-1]


def _date(days: float, section: _Section, epoch: datetime) -> str:
    tokens = [token for token in section.tokens if token != '"']
    places = tokens.count("0")  # of a second
    # Excel rounds to the last place of the seconds, and cuts off any larger unit that is not shown.
    seconds, fraction = divmod(int(days * 86400 * 10**places + 0.5), 10**places)
    if not 0 <= days < 2_957_000 or re.fullmatch("f[48]00|x-sys.*|[0-9a-f]{5,}", section.locale):
        raise FormatError  # the computer's own long date or time, or another calendar
    moment, decimals = epoch + timedelta(seconds=seconds), iter(f"{fraction:0{places}}")
    units = [(i, token.lstrip("[")[0]) for i, token in enumerate(tokens) if token[0] in "ymdhs["]
    around = zip([(0, ""), *units], units, [*units[1:], (0, "")], strict=False)
    minutes = {i for (_, last), (i, _), (_, then) in around if last == "h" or then == "s"}
    names = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}

    def written(place: int, token: str) -> str:
        if token[0] == '"' or token in ("/", ".", ",", "0"):
            return next(decimals) if token == "0" else token.removeprefix('"')
        if re.fullmatch(r"\[(h+|m+|s+)]", token):  # time that has passed
            return str(seconds // _SECONDS_IN[token[1]]).zfill(len(token) - 2)
        unit = "minute" if token[0] == "m" and len(token) < 3 and place in minutes else token[0]
        if unit in "ymd" and days < 61 and epoch.year < 1900:  # Excel has a 29 February 1900
            raise FormatError
        if token in names and _ENGLISH.fullmatch(section.locale or "en"):
            return moment.strftime(names[token])
        hour = (moment.hour + 11) % 12 + 1 if "am/pm" in tokens else moment.hour
        values = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
        values["minute"] = moment.minute
        if unit == "y":
            return str(moment.year)[2 * (len(token) < 3) :]
        if unit not in values or len(token) > 2:
            raise FormatError
        return str(values[unit]).zfill(len(token))

    return "".join(written(place, token) for place, token in enumerate(tokens))
