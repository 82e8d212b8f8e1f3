"""The Jinja chat template that goes into the GGUF file.

llama.cpp always uses it. Ollama 0.24 uses the Modelfile's TEMPLATE, but later versions take this
one if it seems to offer more, as when it has the word "tools" (shouldPreferChatTemplate in their
server/images.go). So the two must write the same prompt.
"""

from support.lm.chat_template import chat_template, with_default_system
from support.lm.templates import Template

# Tool calls and results that follow the last question stay. The earlier replies are read all the
# same, since llama.cpp watches what a template reads of a trial chat, and would otherwise hand it
# a call's arguments as a string.
_FROM_LAST_QUESTION = (
    "{%- set last_question = namespace(at=0) %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last_question.at = loop.index0 %}"
    "{% elif m.role == 'assistant' %}{% set unused = m | tojson %}{% endif %}"
    "{% endfor %}"
    "{% if last_question.at and messages[0].role == 'system' %}"
    "{% set messages = messages[:1] + messages[last_question.at:] %}"
    "{% else %}{% set messages = messages[last_question.at:] %}{% endif %}"
)


def chat_source(template: Template, system: str | None, history: bool) -> str:
    """Without `history`, it writes each question as if it were the first."""
    source, named = chat_template(template, system), template.tokenizer.hf.chat_template
    if template.name == "model" and isinstance(named, dict) and "tool_use" in named:
        # transformers takes that one for a row with tools. Jinja drops a template's last newline.
        sources = with_default_system(named["tool_use"], system), source
        with_tools, without = (each.removesuffix("\n") for each in sources)
        source = "{% if tools %}" + with_tools + "{% else %}" + without + "{% endif %}"
    return source if history else _FROM_LAST_QUESTION + source
