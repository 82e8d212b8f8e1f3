"""Notices a template's markers that were typed into a row: speakers, cues and end tokens."""

import re
from typing import Any

from support.errors import RowError
from support.rows.records import Prompt, Record, Turn

# A row is templated if it opens with a marker, and names a speaker. A text that
# only mentions a marker does not.
_OPENS = re.compile(
    r"\s*+(?:<s>\s*+|<bos>\s*+)?"
    r"(<[|\uff5c][^<>\s]{1,40}>|<start_of_turn>|\[INST\]|<<SYS>>|\[SYSTEM_PROMPT\]|\[gMASK\])"
    r"((?:system|user)\n)?"
)
_HANDS_OVER = re.compile(
    r"(?:\|>|turn>)\s?(?:assistant|model)\b|<[|\uff5c](?:assistant|chatbot_token|bot)[|\uff5c]>"
    r"|\[/INST\]",
    re.IGNORECASE,
)
_IN_WORDS = re.compile(r"### ?(?:Response|Assistant|Answer):|ASSISTANT:|\nAssistant:|<bot>:")
_CUE = re.compile(rf"(?:{_IN_WORDS.pattern}|(?i:{_HANDS_OVER.pattern}))\Z")
# By name, since a tag such as <|end_of_solution|> is a part of its reply.
_END = re.compile(
    r"(</s>|<eos>|<end_of_turn>|<turn\|>|<\uff5cend\u2581of\u2581sentence\uff5c>|<\|(?:end"
    r"|endoftext|end_of_text|im_end|eo[stm](?:_id)?|end_of_turn(?:_token)?|return)\|>)\Z",
    re.IGNORECASE,
)


def is_transcript(value: Any) -> bool:
    text = value if isinstance(value, str) else ""
    return "\nAssistant:" in text and text.lstrip().startswith("Human:")


def transcript_turns(text: str) -> tuple[Turn, ...]:
    """The turns of a 'Human: ... Assistant: ...' transcript that ends with a bare 'Assistant:'."""
    gap = "\n\n" if text.rstrip().endswith("\n\nAssistant:") else "\n\n?"
    parts = re.split(rf"(?:^\s*|{gap})(Human|Assistant): ?", text)[1:-2]
    roles = ("user" if who == "Human" else "assistant" for who in parts[::2])
    return tuple(map(Turn, roles, parts[1::2]))


def check_markers(record: Record, is_meant: bool) -> str | None:
    """Refuses a templated row, unless it `is_meant` as plain text. Returns any milder note."""
    asked, reply = _first_question(record.prompt), record.reply
    whole = f"{asked}\n{reply}\n{record.rejected}" if record.rejected else f"{asked}\n{reply}"
    if is_meant or not ("<" in whole or ":" in whole or "[" in whole):  # every marker has one
        return None
    opening = _OPENS.match(asked) or _OPENS.match(reply)
    if opening and (opening[2] or _HANDS_OVER.search(whole)):
        raise RowError(
            f"the row is already templated ({opening[1]}), and typed markers would be learned as "
            'plain text. Give its turns as "messages", without the markers. To learn it as it '
            'stands, add "verbatim": true'
        )
    if record.kind == "text" and (_IN_WORDS.search(reply) or _HANDS_OVER.search(reply)):
        return (
            "the text is already templated, so its questions are learned too. To learn the replies "
            'alone, give the turns as "messages"'
        )
    return None


def refuse_second_template(prompt: Prompt, is_completion: bool) -> None:
    """Of a prompt that ends by calling for the reply, as with "### Response:"."""
    if not isinstance(prompt, str) and (cue := _CUE.search(_first_question(prompt).rstrip()[-40:])):
        flag = ", or pass --template none" * is_completion
        raise RowError(
            f'the prompt is already templated ("{cue[0].strip()}"), and would get a second '
            f'template. Delete the first, or add "verbatim": true{flag}'
        )


def _first_question(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return next((turn.text for turn in prompt if turn.role == "user"), "")


def without_typed_ends(record: Record) -> Record:
    """An end token that closes a reply stands for its end, and the template adds the real one."""
    is_plain = len(record.prompt) == 1 and ">" not in record.reply + (record.rejected or "")
    return record if is_plain else record.with_each_turn(_turn_ended)


def _turn_ended(turn: Turn) -> Turn:
    if turn.role != "assistant" or turn.continues or ">" not in turn.text:
        return turn
    text = turn.text
    for _ in range(3):  # the end of a turn may have the end of the text behind it
        if not (closing := _END.search(text.rstrip()[-40:])):
            break
        rest = text.rstrip().removesuffix(closing[1])
        is_html = closing[1] == "</s>" and rest.count("<s>") > rest.count("</s>")
        if is_html or not (rest.strip() or turn.details):  # alone, it is the answer
            break
        text = rest.rstrip(" ")
    return turn._replace(text=text)
