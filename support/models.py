"""Loads a model ready to train or to run, and saves it as a plain Hugging Face folder."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from support.console import say
from support.devices import Machine, keep_freed_memory
from support.errors import UserError
from support.hub import first_line, model_folder, quiet_transformers
from support.packing import enable_packing
from support.templates import CHATML_MARKERS, Template

Model = Any  # a Hugging Face causal language model, perhaps wrapped by peft


def load_config(name: str | Path) -> Any:
    quiet_transformers()
    from transformers import AutoConfig

    folder = model_folder(name)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a damaged config.json raises errors of many kinds
        raise _unusable(name, first_line(error)) from None


def load_model(
    name: str | Path, template: Template, machine: Machine, quiet: bool = False
) -> Model:
    """The model in fp32, whatever type it is stored in, and with dropout off."""
    config, folder = load_config(name), model_folder(name, weights=True)
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM

    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
    keep_freed_memory()
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise _unusable(name, first_line(error)) from None
    if found["missing_keys"]:
        raise _unusable(name, f"it has no weights for {min(found['missing_keys'])}")
    if any("MaskedLM" in kind for kind in config.architectures or ()):
        raise _unusable(name, "it does not read from left to right")
    if template.new_ids:
        _make_room_for_markers(model, template)
    if machine.device.type != "mps":  # untested there, so Apple GPUs keep to the usual path
        enable_packing(model)
    model.to(machine.device).eval()
    if not quiet:
        say(f"Loaded {name}: {model.num_parameters() / 1e6:,.0f}M parameters, on {machine}.")
    return model


def _unusable(name: str | Path, reason: str) -> UserError:
    return UserError(
        f"{name} does not load as a causal language model ({reason}). Choose another --model."
    )


@torch.no_grad()
def _make_room_for_markers(model: Model, template: Template) -> None:
    """New rows start as the average token, but <|im_end|> as the end token: it means the same."""
    tokenizer, new = template.tokenizer, template.new_ids
    if tokenizer.n_vocab > model.get_input_embeddings().num_embeddings:  # some have rows to spare
        model.resize_token_embeddings(tokenizer.n_vocab, mean_resizing=False)
    end = tokenizer.controls[CHATML_MARKERS[1]]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for table in layer.parameters():
            table[new.start : new.stop] = table[: new.start].mean(dim=0)
            if end in new:
                table[end] = table[tokenizer.eot_token]


def save_model(model: Model, template: Template, folder: Path) -> None:
    """With the template and its stop tokens, so that plain transformers uses it as we do."""
    from transformers import GenerationConfig

    if not all(weight.sum().isfinite() for weight in model.parameters()):
        raise UserError("Training diverged, so nothing was saved. Lower --learning-rate.")
    tokenizer = template.tokenizer
    if template.name in ("instruction", "chatml"):
        tokenizer.hf.chat_template = template.source
    model.generation_config = GenerationConfig(
        bos_token_id=tokenizer.hf.bos_token_id,
        eos_token_id=template.stop_ids,
        pad_token_id=tokenizer.eot_token,
    )
    model.save_pretrained(folder)
    tokenizer.hf.save_pretrained(folder)
