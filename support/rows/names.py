"""The names that each field of a row goes by, the preferred one first."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache


def spellings(names: str) -> tuple[str, ...]:
    """Each name as a plain key, and as the plain key of its camelCase."""
    return tuple(dict.fromkeys([*names.split(), *names.replace("_", "").split()]))


TURNS = spellings("messages conversations conversation contents")
QUESTION = spellings("instruction question prompt query input problem input_text")
REPLY = spellings("response output answer completion solution ground_truth answers output_text")
ANSWER = spellings("answer ground_truth reward_model")  # what a reward compares a reply with
CHOSEN = spellings("chosen preferred_output chosen_response")
REJECTED = spellings("rejected non_preferred_output rejected_response")
CONTEXT = spellings("input context passage")
SYSTEM = spellings("system system_prompt system_message system_instruction")
REASONING = spellings("reasoning_content reasoning thinking")
TOOLS = spellings("tools functions tool_config")
SPEAKER = spellings("role from author speaker sender")

_NOUN = "(?:response|output|message|answer|completion|text|conversation|reply|solution|summary)s?"
SIDES = {  # the words that name a side alone, and those that do so beside a noun
    "chosen": ("chosen|preferred", "accepted|winning|winner|better|good|positive"),
    "rejected": ("reject(?:ed)?|(?:non|dis|un)preferred", "losing|loser|worse|bad|negative"),
}
_CONTENT = {*TURNS, *QUESTION, *REPLY, "text", "input_ids", "segments"}


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """'Best Answer ' and 'best_answer' name the same field."""
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())


@lru_cache(maxsize=4096)
def side_named(key: str) -> str | None:
    """Which side of a pair a plain key holds, if any."""
    for side, (alone, beside) in SIDES.items():
        word = f"(?:{alone}|{beside})"
        if re.fullmatch(f"{alone}|{word}{_NOUN}|{_NOUN}{word}", key.replace("_", "")):
            return side
    return None


def is_a_reply(key: str) -> bool:
    """Whether some layout reads this plain key as a reply. generate.py writes "reply"."""
    return key in (*REPLY, *REASONING, "reply") or bool(side_named(key))


def recognised(keys: Iterable[str], named: Collection[str] = ()) -> int:
    """How many of these keys hold a prompt or a reply. `named` are those of the column flags."""
    plain = {plain_key(key) for key in keys if len(key) < 200}
    return sum(key in _CONTENT or key in named or bool(side_named(key)) for key in plain)
