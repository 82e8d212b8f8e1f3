"""LoRA, through peft: freeze the model, and train a low-rank correction beside each matrix."""

import warnings
from pathlib import Path

from support.console import say
from support.lm.models import Model
from support.lm.templates import Template


def add_adapters(model: Model, rank: int, template: Template, quiet: bool = False) -> Model:
    """Rank 0 adds none. Adapters start at zero, so the model's outputs are as they were."""
    if not rank:
        return model
    from peft import LoraConfig, get_peft_model

    marker_rows = None
    reads, writes = model.get_input_embeddings(), model.get_output_embeddings()
    # A base model has never used its turn markers, and frozen embeddings could not learn to.
    if template.end_ids[-1] != template.tokenizer.eot_token:
        markers = sorted({*template.new_ids, template.end_ids[-1]})
        layers = [reads] if not writes or reads.weight is writes.weight else [reads, writes]
        marker_rows = {name: markers for name, layer in model.named_modules() if layer in layers}
    config = LoraConfig(
        task_type="CAUSAL_LM" if writes else "SEQ_CLS",  # a scalar head is trained whole
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        trainable_token_indices=marker_rows,
    )
    with warnings.catch_warnings(action="ignore"):  # peft reports that GPT-2 stores W transposed
        model = get_peft_model(model, config).eval()
    trained, total = model.get_nb_trainable_parameters()
    if not quiet:
        say(f"LoRA of rank {rank} trains {trained / 1e6:.1f}M parameters, {trained / total:.1%}.")
    return model


def merge_adapters(model: Model, folder: Path, base_name: str) -> Model:
    """Save any adapters in `folder`/adapter, then add them into the weights."""
    if not hasattr(model, "peft_config"):
        return model
    # Left alone, peft would write down where on this machine the model was loaded from.
    base = model.get_base_model()
    base.name_or_path = base.config.name_or_path = base_name
    model.active_peft_config.base_model_name_or_path = base_name
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        return model.merge_and_unload().requires_grad_()
