"""The Jinja chat template with which another program writes a prompt as we do."""

import re
from typing import Any

from support.lm.templates import Template

_BEFORE = "{%- if messages[0].role != 'system' %}{% set messages = [{'role': 'system', 'content': '"
_AFTER = "'}] + messages %}{% endif %}"
_DEFAULT_SYSTEM = re.compile(rf"\A{re.escape(_BEFORE)}(?:[^'\\]|\\.)*+{re.escape(_AFTER)}")
# llama.cpp's Jinja knows only the short escapes, so all else is written as it stands.
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})


def chat_template(template: Template, system: str | None = None) -> str:
    """`system` is put before a conversation that brings no system prompt of its own."""
    hf = template.tokenizer.hf
    source = hf.get_chat_template() if template.name == "model" else template.source
    return with_default_system(source, system)


def with_default_system(source: Any, system: str | None) -> Any:
    """It takes the place of an earlier run's, and "" leaves none. `source` is one template, or
    several by name."""
    if system is None or not (system or source):
        return source
    if isinstance(source, dict):
        return {name: with_default_system(each, system) for name, each in source.items()}
    default = _BEFORE + system.translate(_ESCAPES) + _AFTER if system else ""
    return default + _DEFAULT_SYSTEM.sub("", source)
