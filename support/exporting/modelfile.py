"""Writes Ollama's Modelfile: which GGUF file, how turns become text, and when to stop.

It takes a Go template. Ours goes through a conversation part by part, and before each it prints
what the Jinja template puts between that part and the one before it.
"""

import json
import re
from pathlib import Path
from typing import Any

from support.checkpoint.opening import Checkpoint
from support.errors import UserError
from support.exporting.gaps import Gaps, find_gaps
from support.exporting.vocabulary import added_start
from support.lm.templates import Template
from support.outputs import is_ours

# A line @PART VALUE prints that part. One that starts with "tools:" or "think:" is only for a
# model that has them: Ollama offers tools and thinking if a template so much as names them.
_CONVERSATION = """
{{- $last := "start" }}{{ $asked := 0 }}
{{- range $i, $turn := .Messages }}{{ if eq .Role "user" }}{{ $asked = $i }}{{ end }}{{ end }}
{{- if .System }}
  @system {{ .System }}
{{- end }}
tools:{{- range .Tools }}
tools:  @tool {{ template "tool" .Function }}
tools:{{- end }}
{{- range $i, $turn := .Messages }}
  {{- if lt $i FIRST_TURN }}
  {{- else if eq .Role "user" }}
    @user {{ .Content }}
tools:  {{- else if eq .Role "tool" }}
tools:    @result {{ .Content }}
tools:  {{- else if len .ToolCalls }}
think:    {{- if and .Thinking (gt $i $asked) }}
think:      @thought {{ template "trimmed" .Thinking }}
think:    {{- end }}
tools:    {{- if .Content }}
tools:      @remark {{ template "trimmed" .Content }}
tools:    {{- end }}
tools:    {{- range .ToolCalls }}
tools:      @name {{ .Function.Name }}
tools:      @arguments {{ template "json" .Function.Arguments }}
tools:    {{- end }}
  {{- else if eq .Role "assistant" }}
    @reply {{ .Content }}
  {{- end }}
{{- end }}
@end
think:{{- if and .IsThinkSet (not .Think) (eq $last "end") }}NO_THOUGHT{{ end }}"""

# Ollama learns how a call or a thought starts from the plain text at the first place that names
# .ToolCalls or .Thinking (tools/template.go and thinking/template.go).
_TAGS = """
tools:{{- if false }}{{ if .ToolCalls }}CALL_TAG{{ end }}{{ end }}
think:{{- if false }}{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"""

# Go writes JSON without spaces, escapes < > and &, and puts "required" before "properties".
# "trimmed" drops the newline that Ollama leaves on a text when it takes off the tag after it.
_FOR_TOOLS = r"""
{{- define "json" }}{{ $rest := json . }}{{ $quoted := false }}
  {{- range len $rest }}{{ if $rest }}{{ $next := slice $rest 0 1 }}
    {{- if eq $next `\` }}{{ $next = slice $rest 0 2 }}{{ end }}
    {{- if eq $next `\u` }}{{ $next = slice $rest 0 6 }}{{ end }}
    {{- if eq $next `"` }}{{ $quoted = not $quoted }}{{ end }}
    {{- if eq $next `\u003c` }}<
    {{- else if eq $next `\u003e` }}>
    {{- else if eq $next `\u0026` }}&
    {{- else }}{{ $next }}{{ end }}
    {{- if and (eq $next "," ":") (not $quoted) }} {{ end }}
    {{- $rest = slice $rest (len $next) }}
  {{- end }}{{ end }}
{{- end }}
{{- define "tool" }}{"type": "function", "function": {"name": {{ template "json" .Name }}
  {{- with .Description }}, "description": {{ template "json" . }}{{ end }}
  {{- with .Parameters }}{{ if .Type }}, "parameters": {"type": {{ template "json" .Type }}
    {{- if ne (json .Properties) "null" }}, "properties": {{ template "json" .Properties }}{{ end }}
    {{- if ne (json .Required) "null" }}, "required": {{ template "json" .Required }}{{ end }}
    {{- with .Defs }}, "$defs": {{ template "json" . }}{{ end }}}
  {{- end }}{{ end }}}}
{{- end }}
{{- define "trimmed" }}{{ $end := len (slice . 1) }}
  {{- if eq (slice . $end) "\n" }}{{ slice . 0 $end }}{{ else }}{{ . }}{{ end }}
{{- end }}"""


def modelfile_path(gguf_file: Path) -> Path:
    """`Modelfile`, unless that is someone else's, another export's, or was edited."""
    paths = [gguf_file.with_name("Modelfile"), gguf_file.with_suffix(".Modelfile")]
    start = f'FROM "./{gguf_file.name}"'.encode(errors="replace")
    own = (p for p in paths if p.is_file() and is_ours(p) and p.read_bytes().startswith(start))
    return next(own, paths[paths[0].exists()])


def modelfile_text(gguf_file: Path, checkpoint: Checkpoint, go_template: str) -> str:
    if not _can_quote(gguf_file.name):
        raise UserError(f"A Modelfile cannot name {gguf_file.name!a}. Choose a plainer --output.")
    template, system = checkpoint.template, checkpoint.system
    stops = (template.tokenizer.decode([token]) for token in template.stop_ids)
    lines = [
        f'FROM "./{gguf_file.name}"',
        f'TEMPLATE """{go_template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops if _can_quote(stop)),
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_predict {checkpoint.reply_limit}",
    ]
    # The template has the system prompt in any case. Here it is easier to see and to change.
    if system and '"""' not in system and re.sub("[\n\t]", "", system).isprintable():
        lines.append(f'SYSTEM """{system}"""')
    return "\n".join(lines) + "\n"


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops a character that is not printable."""
    return text.isprintable() and '"' not in text


def go_template(template: Template, source: str, history: bool) -> tuple[str, bool]:
    """Its text, and whether that has tools. `source` writes whole conversations, whether or not
    this one is to keep the `history`."""
    start = template.tokenizer.decode(added_start(template))  # Ollama adds that itself

    def render(messages: list[dict[str, Any]], **options: Any) -> str:
        return template.tokenizer.hf.apply_chat_template(
            messages, chat_template=source, add_generation_prompt=True, tokenize=False, **options
        ).removeprefix(start)

    gaps = find_gaps(render)
    if ("user", "end") not in gaps or (history and ("reply", "user") not in gaps):
        raise UserError(
            "The model's chat template cannot be written for Ollama. Train with --template chatml."
        )
    gaps["user", "user"] = "\n\n"  # as Ollama joins two questions in a row
    call = gaps.get(("user", "name"), "").removeprefix(gaps["user", "end"])
    tag = re.match(r"\s*(<[\w|]+>)\s*\{", call)  # Ollama finds only JSON, behind a tag
    has = {
        "tools": bool(tag),
        "think": bool(tag) and "<think>" in gaps.get(("user", "thought"), ""),
    }
    question = [{"role": "user", "content": "a"}]
    no_thought = render(question, enable_thinking=False).removeprefix(render(question))
    values = {
        "FIRST_TURN": "0" if history else "$asked",
        "CALL_TAG": tag[1] if tag else "",
        "NO_THOUGHT": _printed(no_thought),
    }
    text = _TAGS + _CONVERSATION
    text = re.sub(r"\n(tools|think):(.*)", lambda line: f"\n{line[2]}" * has[line[1]], text)
    text = re.sub(  # in one pass, since a system prompt may hold any of these words
        r"(?m)^( *)@(\w+) ?(.*)|" + "|".join(values),
        lambda found: values[found[0]] if found[0] in values else _part(gaps, *found.groups()),
        text,
    )
    return text + _FOR_TOOLS * has["tools"], has["tools"]


def _part(gaps: Gaps, indent: str, part: str, value: str) -> str:
    """A part that cannot follow the last is skipped, such as a result whose call Ollama cut off."""
    cases = [
        f'if eq $last "{last}" }}}}{_printed(text)}{value}{{{{ $last = "{part}" }}}}'
        for (last, following), text in gaps.items()
        if following == part
    ]
    if not cases:
        return ""
    return indent + "{{- " + f"\n{indent}{{{{- else ".join(cases) + f"\n{indent}{{{{- end }}}}"


def _printed(text: str) -> str:
    """Escaped in a Go string, no text can start an action or end the Modelfile's quote."""
    quoted = json.dumps(text, ensure_ascii=False)
    escaped = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
    return "{{ " + escaped + " }}" if text else ""
