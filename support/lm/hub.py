"""Finds a model's folder: on disk, in Hugging Face's cache, or by downloading it."""

import json
import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from support.atomic import move_finished_run_up
from support.commands import script
from support.console import say
from support.errors import UserError
from support.settings import SFT_DIR, STAGES

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


def is_local(model: str | Path) -> bool:
    """Whether `model` means a folder. A name on the hub is `name` or `owner/name`."""
    path = Path(model)
    return (
        path.exists()
        or len(path.parts) > 2
        or path.is_absolute()
        or str(model).startswith((".", "~"))
        or (len(path.parts) == 2 and (path.parts[0] == SFT_DIR.parts[0] or path.parent.is_dir()))
    )


def full_name(model: str | Path) -> str:
    """A name for the model that still finds it from another working directory."""
    return str(Path(model).expanduser().resolve()) if is_local(model) else Path(model).as_posix()


def model_folder(model: str | Path, weights: bool = False) -> Path:
    """The folder with the model's configuration and tokenizer, and its weights if asked for."""
    if is_local(model):
        folder = Path(model).expanduser()
        move_finished_run_up(folder)  # in case its run was killed at the very last moment
        if not (folder / "config.json").is_file():
            maker = script(STAGES.get(SFT_DIR.parent / folder.name, STAGES[SFT_DIR]))
            raise UserError(f"There is no model in {model}. Run {maker} first, or check the path.")
        if not _is_whole(folder, weights):
            raise UserError(f"{model} lacks its tokenizer or weights. Save or copy it again.")
        return folder

    name = full_name(model)
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _is_whole(Path(cached).parent, weights):
            return Path(cached).parent  # without asking the network
        say(f"Downloading {'the weights' if weights else 'the tokenizer'} of {name} ...")
        huggingface_hub.logging.set_verbosity_error()
        formats = (["model*.safetensors"], ["pytorch_model*.bin"]) if weights else ([],)
        for patterns in formats:
            found = huggingface_hub.snapshot_download(
                name, allow_patterns=_SMALL_FILES + patterns, ignore_patterns=["*/*"]
            )
            if _is_whole(Path(found), weights):
                return Path(found)
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"{name} is not a folder, and it could not be downloaded from huggingface.co "
            f"({type(error).__name__}). Check the name and the connection."
        ) from None
    raise UserError(f"{name} has no PyTorch weights with a tokenizer. Choose another --model.")


def _is_whole(folder: Path, weights: bool) -> bool:
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        return False
    if not weights:
        return True
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return True
        if (index := folder / f"{name}.index.json").is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return all((folder / shard).is_file() for shard in shards)
    return False


def quiet_transformers() -> None:
    """Import transformers, which takes seconds, and turn off its bars and advice."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Saving a model imports DeepSpeed if it is installed, which then sets its own level and talks.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # about a kernel that we do not use
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
