"""Finds a model's folder: on disk, in Hugging Face's cache, or by downloading it."""

import json
import logging
import zlib
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from support.commands import SCRIPTS, script
from support.console import say
from support.errors import UserError
from support.outputs import finished_draft
from support.settings import SFT_DIR

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_TOKENIZER_FILES = (
    "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json merges.txt "
    "vocab.json vocab.txt tokenizer.model chat_template.jinja"
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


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
    if not is_local(model):
        return Path(model).as_posix()
    folder = Path(model).expanduser().resolve()
    # RUN holds the base of RUN/adapter with the adapter added, though that base may be gone.
    is_ours = folder.name == "adapter" and (folder.parent / "run.json").is_file()
    return str(folder.parent if is_ours and _is_whole(folder.parent, weights=True) else folder)


def model_folder(model: str | Path, weights: bool = False) -> Path:
    """The folder with the model's configuration and tokenizer, and its weights if asked for.

    That of a LoRA adapter may lack the first two. See `base_folder`.
    """
    if is_adapter(Path(model).expanduser()):
        return Path(full_name(model))
    if is_local(model):
        folder = Path(model).expanduser()
        if finished_draft(folder):
            raise UserError(
                f"A run has finished, but has not moved its model into {model}. Nothing is lost. "
                "If it was stopped, run its command again with --resume."
            )
        if not (folder / "config.json").is_file():
            # A script's default folder has the name of its subcommand.
            maker = script(SCRIPTS.get(folder.name, SCRIPTS[SFT_DIR.name])[0])
            raise UserError(f"There is no model in {model}. Run {maker} first, or check the path.")
        if not _is_whole(folder, weights):
            raise UserError(f"{model} lacks its tokenizer or weights. Save or copy it again.")
        return folder

    name = full_name(model)
    try:
        for config in ("config.json", _ADAPTER_CONFIG):
            cached = huggingface_hub.try_to_load_from_cache(name, config)
            snapshot = Path(cached).parent if isinstance(cached, str) else None
            if snapshot and _is_whole(snapshot, weights) and _all_arrived(name):
                return snapshot  # without asking the network
        say(f"Downloading {'the weights' if weights else 'the tokenizer'} of {name} ...")
        huggingface_hub.logging.set_verbosity_error()
        formats = ["model*.safetensors", _ADAPTER_WEIGHTS], ["pytorch_model*.bin"]
        for patterns in formats if weights else ([],):
            found = huggingface_hub.snapshot_download(
                name, allow_patterns=_SMALL_FILES + patterns, ignore_patterns=["*/*"]
            )
            if _is_whole(Path(found), weights):
                return Path(found)
    except Exception as error:  # the hub, its HTTP client and its transfer library each have theirs
        raise UserError(_why_not(name, error)) from None
    raise UserError(f"{name} has no PyTorch weights with a tokenizer. Choose another --model.")


def is_adapter(folder: Path) -> bool:
    """Some programs save the base model's config.json beside an adapter, but none its weights."""
    return (folder / _ADAPTER_CONFIG).is_file() and not _has_weights(folder)


def base_folder(model: str | Path, weights: bool = False) -> Path:
    """model_folder, but for a LoRA adapter that of the model on which it was trained."""
    if not is_adapter(folder := model_folder(model, weights)):
        return folder
    base = _base_name(model, folder)
    problem = f"{model} is a LoRA adapter for {base}"
    remedy = f'If it lies elsewhere, mend "base_model_name_or_path" in {folder / _ADAPTER_CONFIG}.'
    if is_local(base) and not Path(base).expanduser().is_dir():
        raise UserError(f"{problem}, which is not there. {remedy}")
    try:
        found = model_folder(base, weights)
    except UserError as error:
        raise UserError(f"{problem}. {error} {remedy}") from None
    if is_adapter(found):
        raise UserError(f"{problem}, which is an adapter too. Name a whole model as its base.")
    return found


def _base_name(model: str | Path, folder: Path) -> str:
    try:
        config = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        base, kind = config["base_model_name_or_path"].strip(), config["peft_type"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f'{folder / _ADAPTER_CONFIG} needs a "peft_type" and a "base_model_name_or_path". '
            "Mend it."
        ) from None
    remedy = "Merge it into its base with peft's merge_and_unload, and pass that as --model."
    if kind != "LORA" or config.get("task_type") not in (None, "CAUSAL_LM"):
        raise UserError(f"{model} is no LoRA adapter for a model that writes. {remedy}")
    if config.get("revision") not in (None, "main") and not is_local(base):
        raise UserError(f"{model} is an adapter for another revision of {base}. {remedy}")
    if is_local(model) and not _is_whole(folder, weights=True):
        raise UserError(f"{model} has no {_ADAPTER_WEIGHTS}. Save it as safetensors, not a pickle.")
    if not find_spec("peft"):
        raise UserError(f"{model} is a LoRA adapter, which needs peft. Run: pip install peft")
    return base


def tokenizer_folder(model: str | Path) -> Path:
    """An adapter has a tokenizer of its own if its training changed that or the chat template."""
    folder = model_folder(model)
    return folder if _has_vocabulary(folder) else base_folder(model)


def _all_arrived(name: str) -> bool:
    """Whether a download that was cut short has left out none of the files that shape tokens.

    snapshot_download(local_files_only=True) cannot tell: where the cache kept no list of the
    repository's files, it returns the folder however little is in it.
    """
    try:
        listed = {file.path for file in huggingface_hub.get_cached_repo_tree(name)}
    except errors.CachedRepoTreeNotFoundError:  # another program's download, which kept no list
        listed = {"tokenizer_config.json", "chat_template.jinja"}
    # None means that nobody has asked the hub for the file yet.
    wanted = listed.intersection(_TOKENIZER_FILES.split())
    return all(huggingface_hub.try_to_load_from_cache(name, file) is not None for file in wanted)


def _why_not(name: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and then "
                "run: hf auth login"
            )
        if status == 429:
            return (
                f"huggingface.co refused {name}, as its rate limit is reached. Wait five minutes, "
                "or raise the limit by running: hf auth login"
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{name} is not a folder, and it could not be downloaded: huggingface.co shows no "
                "such model. Check the name. For a private model, run: hf auth login"
            )
        cause = cause.__cause__
    return (
        f"{name} is not a folder, and it could not be downloaded from huggingface.co "
        f"({getattr(error, 'strerror', None) or type(error).__name__}). Check the name, the "
        "connection and the free space, and run again."
    )


def weights_fingerprint(model: str | Path) -> str:
    """A checksum of a folder's weights, or the commit of a model from the hub."""
    if not is_local(model):
        return model_folder(model, weights=True).name
    folder, checksum = model_folder(model), 0
    paths = sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")])
    if is_adapter(folder):
        checksum = zlib.crc32(weights_fingerprint(base_folder(model, weights=True)).encode())
        paths = [folder / _ADAPTER_CONFIG, folder / _ADAPTER_WEIGHTS]
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _is_whole(folder: Path, weights: bool) -> bool:
    if is_adapter(folder):
        return not weights or (folder / _ADAPTER_WEIGHTS).is_file()
    return _has_vocabulary(folder) and (not weights or _has_weights(folder))


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def _has_weights(folder: Path) -> bool:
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
