"""Lets a model write only valid replies: one of its labels, or JSON that follows a schema.

Before each token is chosen, a grammar says which tokens can still lead to a valid reply, and the
others get a logit of minus infinity. The grammar is about bytes, so it allows every way to split
them into tokens. A greedy reply that is valid without it therefore stays the same with it.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor

from support.console import warn
from support.errors import UserError, first_line
from support.lm.templates import Template
from support.rows.files import read_text
from support.rows.records import ask
from support.settings import Checked, ToolSettings

Schema = dict[str, Any]
Separators = tuple[str, str]  # between items and after a key, as json.dumps takes them

MAX_SCHEMA_BYTES = 100_000
MAX_SCHEMA_OBJECTS = 500  # a much longer chain of $refs overflows the stack of llguidance


@dataclass(frozen=True, kw_only=True)
class ConstraintSettings(Checked):
    schema: Path | None = None
    """A JSON Schema that every reply follows."""
    unconstrained: bool = False
    """Let a model that was trained on a closed set of labels write other replies too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schema and self.unconstrained:
            raise UserError("--schema is a constraint, and --unconstrained wants none. Pass one.")
        if self.schema and self._has_tools:
            raise UserError("--schema would leave the model no way to call --tools. Pass one.")

    @property
    def _has_tools(self) -> bool:
        return isinstance(self, ToolSettings) and bool(self.tools)

    def constraint(
        self, template: Template, run: Any, schema: Schema | None
    ) -> "Constraint | None":
        """For a model with this RunFile, or None: the schema if there is one, else its labels."""
        if schema is not None:
            return Constraint(template, _json_grammar(template, schema, run and run.separators))
        if labels := self.labels(run):
            return Constraint(template, f"start: ALL\nALL: {one_of(labels, template)}", labels)
        return None

    def labels(self, run: Any) -> list[str]:
        return (
            run.labels if run and run.labels and not (self.unconstrained or self._has_tools) else []
        )


def read_schema(path: Path | None) -> Schema | None:
    if path is None:
        return None
    if not path.is_file():
        raise UserError(f"--schema is {path}, which is no file. Give the path of a JSON Schema.")
    if path.stat().st_size > MAX_SCHEMA_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_SCHEMA_BYTES:,} bytes. Shorten it.")
    text = read_text(path)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({first_line(error)}). Correct it.") from None
    if _without_strings(text).count("{") > MAX_SCHEMA_OBJECTS:
        raise UserError(f"{path} is over the limit of {MAX_SCHEMA_OBJECTS} objects. Shorten it.")
    if not isinstance(schema, dict) or (schema and not schema.keys() & _RULES):
        raise UserError(f'{path} is no JSON Schema. Write one, such as {{"type": "object"}}.')
    if re.search(r'"\$ref"\s*:\s*"[^#]', text):
        raise UserError(f'{path} has a "$ref" to another file. Copy that part into its "$defs".')
    schema.pop("x-guidance", None)  # it could tell llguidance to skip a rule
    if problem := LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}"):
        raise UserError(f"{path} cannot be enforced ({_reason(problem)}). Change it.")
    if _JsonGrammar(schema, None).has_fixed_order:
        warn(f"{path} is too complex to leave the order of keys free. List them as your rows do.")
    return schema


def _reason(problem: str) -> str:
    """Without its place in our grammar, which the user never sees."""
    first = problem.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to .*?: )?|:$", "", first)[:200]


def separators_of(replies: Iterable[str], earlier: Separators | None = None) -> Separators | None:
    """Those of all the replies that are JSON. None if they differ, or are indented."""
    texts = (text for text in map(str.strip, replies) if text.startswith(("{", "[")))
    found = {each for text in texts for each in re.findall(r"[,:]\s*|\s+", _without_strings(text))}
    found.update(earlier or ())
    styles = [style for style in ((", ", ": "), (",", ":")) if found <= set(style)]
    return styles[0] if len(styles) == 1 else None


def _without_strings(text: str) -> str:
    return re.sub(r'(?s)"(?:[^"\\]|\\.)*+"?', "0", text)


# While sampling


class Constraint:
    """A grammar, compiled for a template's tokens."""

    def __init__(self, template: Template, grammar: str, labels: Sequence[str] = ()) -> None:
        self.grammar, self.labels, self.stop_ids = grammar, labels, template.stop_ids
        # By default llguidance allows only its own split of any text that the grammar dictates.
        grammar = '%llguidance {"no_forcing": true}\n' + grammar
        self.start = LLMatcher(_vocabulary(template), grammar, log_level=0)
        self.mask(torch.zeros(1, template.tokenizer.n_vocab), [self.start.deep_copy()])

    def begin(self, rows: int) -> list[LLMatcher]:
        """A matcher for each row, which knows how far in the grammar that has come."""
        return [self.start.deep_copy() for _ in range(rows)]

    def extend(self, matchers: list[LLMatcher], grown: Sequence[Sequence[int]]) -> list[LLMatcher]:
        """Each new row is an old one and a token. Where a row forks, its matcher is copied."""
        last = {row: index for index, (row, _) in enumerate(grown)}
        extended = []
        for index, (row, token) in enumerate(grown):
            extended.append(matchers[row] if last[row] == index else matchers[row].deep_copy())
            extended[-1].consume_token(token)
        return extended

    def mask(self, logits: Tensor, matchers: Sequence[LLMatcher]) -> Tensor:
        """[rows, vocab]. A model's spare rows, which no token has, are never allowed."""
        allowed = torch.zeros(logits.shape, dtype=torch.bool)
        for row, matcher in zip(allowed, matchers, strict=True):
            own = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            row[: len(own)] = own[: len(row)].bool()
            row[self.stop_ids] = matcher.is_accepting()
            if matcher.is_error() or not row.any():
                reason = _reason(matcher.get_error() or "no token fits")
                raise UserError(
                    f"The model cannot write a valid reply ({reason}). Simplify the --schema, or "
                    "for labels pass --unconstrained."
                )
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)


def _vocabulary(template: Template) -> LLTokenizer:
    """Each token's bytes as we decode them. llguidance's own reader knows fewer tokenizers."""
    tokenizer, word = template.tokenizer, template.tokenizer.encode("a")
    silent = {*tokenizer.controls.values(), *template.stop_ids}
    skip, tokens = len(tokenizer.decode(word)), []
    for token in range(tokenizer.n_vocab):
        text = tokenizer.decode([*word, token])[skip:]  # as a first word may lose its space
        spelt = tokenizer.token_bytes(token) if "\ufffd" in text else text.encode()
        # 0xFF starts no text, and marks a control token for llguidance.
        tokens.append(spelt if spelt and token not in silent else b"\xff<[%d]>" % token)

    encode = partial(tokenizer.encode_within)  # it wants a function that has these attributes
    vars(encode).update(tokens=tokens, eos_token_id=template.stop_ids[0], bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(encode))


# Grammars, in llguidance's dialect of Lark


def _json_grammar(template: Template, schema: Schema, separators: Separators | None) -> str:
    space = r"/[ \n]{1,2}/"  # such as a completion starts with
    lead, tail = (
        f"{space} | {_literal(text)}" if text else space for text in template.around_reply
    )
    rules = ["start: opening value TAIL?", f"LEAD: {lead}", f"TAIL: {tail}", _opening(template)]
    return "\n".join([*rules, *_JsonGrammar(schema, separators).rules])


def one_of(labels: Sequence[str], template: Template) -> str:
    """An expression for any of the labels, which llama.cpp's GBNF reads too."""
    lead, tail = (f"{_literal(text)}?" if text else "" for text in template.around_reply)
    spellings = sorted({*labels, *map(str.strip, labels)})  # a template may trim its replies
    return f"{lead} ({' | '.join(map(_literal, spellings))}) {tail}".strip()


def _opening(template: Template) -> str:
    """A model that reasons may do so first. Its template may have opened the thought."""
    if template.name != "model" or "</think>" not in str(template.tokenizer.hf.chat_template):
        return "opening: LEAD?"
    prompt = template.tokenizer.decode(template.encode_prompt(ask("a")))
    if prompt.rstrip().endswith("<think>"):
        return "opening: thought LEAD?\nthought[lazy]: /(?s:.*)<\\/think>/"
    return "opening: thought? LEAD?\nthought[lazy]: /<think>(?s:.*)<\\/think>/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _spellings(text: str) -> str:
    """A JSON string, with and without escapes such as \\u00e9."""
    both = {json.dumps(text), json.dumps(text, ensure_ascii=False)}
    return f"({' | '.join(map(_literal, sorted(both)))})"


# The keywords that limit a value. Others, such as "title", only describe it.
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_OF_ARRAYS = {"type", "items", "minItems", "maxItems"}
_RULES = {*_OF_OBJECTS, *_OF_ARRAYS, "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "not"}
_RULES |= {"patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"}
_RULES |= {"dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}
_RULES |= {"prefixItems", "additionalItems", "uniqueItems", "contains", "pattern", "format"}
_RULES |= {"minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_RULES |= {"multipleOf", "if"}
_MOST_KEYS = 64  # a rule's parameter has this many bits


class _JsonGrammar:
    """llguidance's %json wants an object's keys in the schema's order, which a model may never have
    seen. So we write the rules for objects, and for what holds them, and leave it the rest."""

    def __init__(self, schema: Schema, separators: Separators | None) -> None:
        gap = "" if separators else r"[ \t\r\n]{0,40}"  # bounded, or a model could stall in it
        comma, colon = separators or (f"{gap},{gap}", f"{gap}:{gap}")
        self._options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
        if separators:
            self._options.update(
                item_separator=comma, key_separator=colon, whitespace_flexible=False
            )
        else:
            self._options.update(whitespace_pattern=gap.replace("{0", "{1"))
        self._root, self._names, self.has_fixed_order = schema, dict[str, str](), False
        self.rules = [
            f"COMMA: /{comma}/\nCOLON: /{colon}/",
            rf"OPEN: /\{{{gap}/" + "\n" + rf"CLOSE: /{gap}\}}/",
            rf"OPEN_LIST: /\[{gap}/" + "\n" + rf"CLOSE_LIST: /{gap}\]/",
            r'KEY: /"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*"/',
        ]
        try:
            self.rules.append(f"value: {self._rule(schema)}")
        except (LookupError, TypeError, RecursionError):  # a $ref that only %json can follow
            self.rules = [f"value: {self._left_to_llguidance(schema)}"]

    def _rule(self, schema: Any) -> str:
        """The name of the rule for a part of the schema."""
        if (text := json.dumps(schema)) not in self._names:
            name = self._names[text] = f"part{len(self._names)}"
            self.rules.append(f"{name}: {self._body({} if schema is True else schema, name)}")
        return self._names[text]

    def _body(self, schema: Schema, name: str) -> str:
        used, kind = _RULES.intersection(schema), schema.get("type")
        if used == {"$ref"}:
            steps = schema["$ref"].split("/")
            if steps[0] != "#":
                raise LookupError
            return self._rule(reduce(getitem, steps[1:], self._root))
        # llguidance has refused a oneOf whose options overlap.
        if used in ({"anyOf"}, {"oneOf"}) or (used == {"allOf"} and len(schema["allOf"]) == 1):
            return " | ".join(map(self._rule, schema[used.pop()]))
        if isinstance(kind, list) and used.isdisjoint({"enum", "const"}):
            return " | ".join(self._rule(schema | {"type": each}) for each in kind)
        if kind in ("object", None) and used - {"type"} and used <= _OF_OBJECTS:
            if len({*schema.get("properties", ()), *schema.get("required", ())}) <= _MOST_KEYS:
                return self._object(schema, name)
        elif kind == "array" and used <= _OF_ARRAYS and isinstance(schema.get("items"), dict):
            return self._array(schema)
        elif kind in ("string", "number", "integer", "boolean", "null"):  # these hold no keys
            schema = {key: schema[key] for key in used - (_OF_OBJECTS | _OF_ARRAYS) | {"type"}}
        if '"$ref"' in json.dumps(schema):
            raise LookupError
        is_list = used <= {"type", "enum", "const"} and "string" in (kind or "string")
        values = schema.get("enum", [schema.get("const")]) if is_list else []
        # %json has no escapes in these.
        texts = [each for each in values if isinstance(each, str) and not each.isascii()]
        return " | ".join([self._left_to_llguidance(schema), *map(_spellings, texts)])

    def _left_to_llguidance(self, schema: Schema) -> str:
        self.has_fixed_order |= '"properties": {"' in json.dumps(schema)
        return f"%json {json.dumps(schema | {'x-guidance': self._options})}"

    def _array(self, schema: Schema) -> str:
        item, least = self._rule(schema["items"]), schema.get("minItems", 0)
        most = schema.get("maxItems")
        more = f"(COMMA {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}" * (most != 1)
        items = f"({item} {more})" + "?" * (least == 0)
        return f"OPEN_LIST {items * (most != 0)} CLOSE_LIST"

    def _object(self, schema: Schema, name: str) -> str:
        """The parameter after :: has a bit for each key, which is set once that has been written.
        The required keys have the first bits."""
        required = dict.fromkeys(schema.get("required", ()))
        other = schema.get("additionalProperties", True)
        listed = dict.fromkeys(required, other) | schema.get("properties", {})
        members = [
            f"{_spellings(key)} COLON {self._rule(value)} "
            f"{name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, (key, value) in enumerate(listed.items())
            if value is not False
        ]
        if other is not False:
            unlisted = "".join(f" & ~{_spellings(key)}" for key in listed)
            self.rules.append(f"{name.upper()}_KEY: KEY{unlisted}")
            members.append(f"{name.upper()}_KEY COLON {self._rule(other)} {name}_rest::_")
        close = "CLOSE" + f" %if is_ones([0:{len(required)}])" * bool(required)
        self.rules += [
            f"{name}_first::_: " + "\n | ".join([close, *members]),
            f"{name}_rest::_: " + "\n | ".join([close, *(f"COMMA {each}" for each in members)]),
        ]
        return f"OPEN {name}_first::0x0"
