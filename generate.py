"""Talk to a checkpoint, in the template that it was trained with.

With --prompt it answers once. Without, it asks for prompts until you enter an empty line, and a
model that was trained on conversations remembers the earlier turns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from support.cli import run_script
from support.console import say, warn
from support.errors import UserError
from support.history.run_file import latest_checkpoint, read_run
from support.lm.decoding import context_length
from support.lm.devices import Machine, set_up_machine
from support.lm.models import Model, load_model
from support.lm.templates import Template, default_template
from support.rows.fields import as_text
from support.rows.records import Prompt, Turn, ask
from support.settings import MachineSettings, TemplateName
from utils import Sampling, load_tokenizer, stream_tokens


@dataclass(kw_only=True)
class GenerateSettings(Sampling, MachineSettings):
    model: str | None = None
    """A folder or a Hugging Face name. By default checkpoints/dpo, else sft, else pretrain."""
    prompt: str | None = None
    """Answer this and exit."""
    system: str | None = None
    """A system prompt to put before the first turn."""
    template: TemplateName | None = None
    """How turns become text. By default the one that the model was trained with."""


def next_tokens(
    model: Model, template: Template, prompt_ids: list[int], sampling: Sampling
) -> Iterator[int]:
    """A reply ends where the context does. Plain text goes on from its own last part."""
    new: list[int] = []
    while (left := sampling.max_new_tokens - len(new)) and not template.has_stopped(new):
        rest = replace(sampling, max_new_tokens=left)
        for _, token in stream_tokens(model, [prompt_ids + new], template.stop_ids, rest):
            new.append(token)
            yield token
        if template.name != "none":
            break


def stream_reply(
    model: Model, template: Template, prompt: Prompt, settings: GenerateSettings, machine: Machine
) -> str:
    """Print a reply as it is written, and return it."""
    prompt_ids, context = template.encode_prompt(prompt), context_length(model.config)
    if settings.fit_prompt(prompt_ids, context) != prompt_ids:
        warn(f"the model reads {context} tokens at most, so the start of the prompt is left out.")
    reply: list[int] = []
    shown = ""
    with machine.autocast():
        for token in next_tokens(model, template, prompt_ids, settings):
            reply.append(token)
            text = template.decode_reply(reply, prompt).rstrip("\ufffd")  # half a character waits
            say(text[len(shown) :], end="")
            shown = text
    text = template.decode_reply(reply, prompt)
    say(text[len(shown) :])
    if not template.has_stopped(reply):
        warn(f"the reply was cut off after {len(reply)} tokens. See --max-new-tokens.")
    return text


def main(settings: GenerateSettings) -> None:
    for flag, text in (("--prompt", settings.prompt), ("--system", settings.system)):
        if text is not None and not text.strip():
            raise UserError(f"{flag} is empty. Give it some text, or leave the flag out.")
    name = settings.model or latest_checkpoint()
    machine, run, tokenizer = set_up_machine(settings), read_run(name), load_tokenizer(name)
    trained_with = run.template if run else default_template(tokenizer)
    template = Template(settings.template or trained_with, tokenizer)
    model = load_model(name, template, machine, quiet=settings.prompt is not None)
    history: tuple[Turn, ...] = (Turn("system", settings.system),) if settings.system else ()

    def prompt_for(text: str) -> Prompt:
        text = as_text(text, "prompt")
        if template.name == "none":
            return "\n\n".join([*(turn.text for turn in history), text])
        return history + ask(text)

    if settings.prompt is not None:
        stream_reply(model, template, prompt_for(settings.prompt), settings, machine)
        return
    say("Type a prompt. An empty line quits.")
    while text := read_line():
        reply = stream_reply(model, template, prompt_for(text), settings, machine)
        if template.name in ("chatml", "model"):
            history += (*ask(text), Turn("assistant", reply))


def read_line() -> str:
    try:
        line = input("\n> ")
    except EOFError:
        return ""
    return line if line.strip() else ""


if __name__ == "__main__":
    run_script(main, GenerateSettings, __doc__)
