"""Writes Ollama's Modelfile: which GGUF file, how turns become text, and when to stop."""

import json
import re
from pathlib import Path

import jinja2

from support.errors import UserError, first_line
from support.exporting.vocabulary import added_start
from support.lm.chat_template import chat_template
from support.lm.templates import Template

_SLOT = "\ue000slot\ue000"

# Ollama's templates are Go's. Each name in capitals stands for the fixed text at that place.
_GO_TEMPLATE = """
{{- if .System }}WITH_SYSTEM
{{- else }}BEFORE_FIRST
{{- end }}
{{- range $i, $turn := .Messages }}
{{- if eq $turn.Role "user" }}{{ $turn.Content }}
{{- if eq (len (slice $.Messages $i)) 1 }}AFTER_LAST
{{- else }}BEFORE_REPLY
{{- end }}
{{- else if eq $turn.Role "assistant" }}{{ $turn.Content }}
{{- if gt (len (slice $.Messages $i)) 1 }}AFTER_REPLY
{{- end }}
{{- end }}
{{- end }}"""


def modelfile_text(
    gguf_file: Path, template: Template, system: str | None, reply_limit: int | None = None
) -> str:
    if not _can_quote(gguf_file.name):
        raise UserError(f"A Modelfile cannot name {gguf_file.name!a}. Choose a plainer --output.")
    stops = (template.tokenizer.decode([token]) for token in template.stop_ids)
    lines = [
        f'FROM "./{gguf_file.name}"',
        f'TEMPLATE """{_go_template(template, system)}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops if _can_quote(stop)),
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        *([f"PARAMETER num_predict {reply_limit}"] if reply_limit else []),
    ]
    # The template has the system prompt in any case. Here it is easier to see and to change.
    if system and '"""' not in system and re.sub("[\n\t]", "", system).isprintable():
        lines.append(f'SYSTEM """{system}"""')
    return "\n".join(lines) + "\n"


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops a character that is not printable."""
    return text.isprintable() and '"' not in text


def _go_template(template: Template, system: str | None) -> str:
    source = chat_template(template, system)
    start = template.tokenizer.decode(added_start(template))  # Ollama adds that itself

    def around(*roles: str) -> list[str]:
        """The fixed texts before, between and after these turns, each as Go prints it."""
        turns = [{"role": role, "content": _SLOT} for role in roles]
        text = template.tokenizer.hf.apply_chat_template(
            turns, chat_template=source, add_generation_prompt=True, tokenize=False
        )
        return [_printed(piece) for piece in text.removeprefix(start).split(_SLOT)]

    try:
        before_first, after_last = around("user")
        _, before_reply, after_reply, _ = around("user", "assistant", "user")
    except (jinja2.TemplateError, ValueError) as error:
        raise UserError(
            f"The model's chat template cannot be written for Ollama ({first_line(error)}). "
            "Train with --template chatml."
        ) from None
    try:
        with_system = "{{ .System }}".join(around("system", "user")[:-1])
    except jinja2.TemplateError:  # the model has no place for a system prompt
        with_system = before_first
    pieces = {
        "WITH_SYSTEM": with_system,
        "BEFORE_FIRST": before_first,
        "AFTER_LAST": after_last,
        "BEFORE_REPLY": before_reply,
        "AFTER_REPLY": after_reply,
    }
    return re.sub("|".join(pieces), lambda found: pieces[found[0]], _GO_TEMPLATE)


def _printed(text: str) -> str:
    """Escaped in a Go string, no text can start an action or end the Modelfile's quote."""
    quoted = json.dumps(text, ensure_ascii=False)
    escaped = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
    return "{{ " + escaped + " }}" if text else ""
