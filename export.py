"""Export a model for llama.cpp and Ollama.

Reads a checkpoint. Writes a GGUF file in fp32, and an Ollama Modelfile beside it. A model's
labels, or a --schema, go into a third file, since neither of those has a place for them.

The one idea: a model is more than its weights. To give the same replies elsewhere, it needs its
tokenizer, its template, its system prompt and its stop tokens too.
"""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from support.checkpoint.opening import latest_checkpoint, open_checkpoint
from support.cli import run_script
from support.commands import shell_line
from support.console import say, warn
from support.errors import UserError
from support.exporting.architecture import add_sizes, check_architecture, named_tensors
from support.exporting.modelfile import go_template, modelfile_path, modelfile_text
from support.exporting.vocabulary import Vocabulary, add_vocabulary, chat_source, read_vocabulary
from support.lm.constraints import ConstraintSettings, one_of, read_schema
from support.lm.devices import CPU
from support.lm.hub import full_name
from support.lm.models import Model, load_config, load_model
from support.outputs import check_outputs, writing
from support.settings import DPO_DIR, PRETRAIN_DIR, SFT_DIR, OutputSettings, require


@dataclass(frozen=True, kw_only=True)
class ExportSettings(OutputSettings, ConstraintSettings):
    model: str | None = None
    """A folder or a Hugging Face name. By default the checkpoint that generate.py would take."""
    output: Path | None = None
    """The GGUF file to write. By default exports/NAME/NAME.gguf, after the model's folder."""
    history: bool | None = None
    """Whether the model sees a chat's earlier turns. By default if it was trained on any."""


def _write_gguf(path: Path, model: Model, vocabulary: Vocabulary, chat_template: str) -> None:
    import gguf

    with closing(gguf.GGUFWriter(path, model.config.model_type)) as writer:
        writer.add_description("Exported by fine-tune-llm")
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        add_sizes(writer, model.config)
        add_vocabulary(writer, vocabulary, rows=model.get_input_embeddings().num_embeddings)
        writer.add_chat_template(chat_template)
        writer.add_sampling_temp(0.0)  # greedy, unless the user asks otherwise
        for name, weight in named_tensors(model):
            writer.add_tensor(name, weight.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def main(settings: ExportSettings) -> None:
    require("Exporting", "gguf")
    name = settings.model or latest_checkpoint(SFT_DIR, DPO_DIR, PRETRAIN_DIR)
    short_name = Path(full_name(name)).name
    output = settings.output or Path("exports", short_name, f"{short_name}.gguf")
    if output.suffix.lower() != ".gguf" or output.is_dir():
        raise UserError(f"--output is {output}. Make it a file whose name ends in .gguf.")

    schema = read_schema(settings.schema)
    check_architecture(name, load_config(name))
    opened = open_checkpoint(name)
    template, system = opened.template, opened.system
    vocabulary = read_vocabulary(name, template)
    history = opened.multi_turn if settings.history is None else settings.history
    in_go, go_has_tools = go_template(
        template, chat_source(template, system, history=True), history
    )
    in_jinja = chat_source(template, system, history)
    modelfile = modelfile_path(output)
    texts = {modelfile: modelfile_text(output, opened, in_go)}
    flags: list[str | Path] = ["-m", output, "-n", str(opened.reply_limit)]
    if schema is not None:  # llama.cpp's own flag for it fails with a chat template
        texts[output.with_suffix(".schema.json")] = json.dumps(schema)
    elif labels := settings.labels(opened.run):
        texts[grammar := output.with_suffix(".gbnf")] = f"root ::= {one_of(labels, template)}\n"
        flags += ["--grammar-file", grammar]
    check_outputs([output, *texts], settings.overwrite, [settings.schema], flag="--output")
    model = load_model(name, template, CPU)

    with writing([output, *texts], settings.overwrite) as (large_draft, *small_drafts):
        for draft, text in zip(small_drafts, texts.values(), strict=True):
            draft.write_bytes(text.encode())
        _write_gguf(large_draft, model, vocabulary, in_jinja)
    if modelfile.name != "Modelfile":
        warn(f"{output.with_name('Modelfile')} is another model's or was edited, so it is kept.")
    if "tool_calls" in in_jinja and not go_has_tools:
        warn("a Modelfile cannot write this model's tools, so Ollama may refuse them.")
    beside = " and ".join(map(str, texts))
    say(f"Saved {output} ({output.stat().st_size / 1e6:,.0f} MB) and {beside}.")
    if not history:
        say("Each question is answered alone. To send the earlier turns too, pass --history True.")
    say(f"With llama.cpp: {shell_line('llama-cli', *flags)}")
    say(f"With Ollama:    {shell_line('ollama', 'create', 'my-model', '-f', modelfile)}")
    if schema is not None:
        say('Send the schema with each request: in "response_format", or for Ollama as "format".')
        warn(
            "both write keys in the schema's order, the required ones first. If your rows have "
            "another order, their replies may be worse with the schema than without it."
        )
    elif labels:
        warn("Ollama takes no grammar, so there the model may still write other labels.")


if __name__ == "__main__":
    run_script(main, ExportSettings, __doc__)
