"""Chooses where an export goes, so that without --overwrite only an earlier one makes way."""

import zlib
from pathlib import Path

from support.errors import UserError
from support.outputs import not_ours

SIGNATURE = "Exported by fine-tune-llm"  # near the start of both files


def check_gguf_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".gguf" or path.is_dir():
        raise UserError(f"--output is {path}. Make it a file whose name ends in .gguf.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            start = file.read(1024)
        if start and SIGNATURE.encode() not in start:
            raise not_ours(path, "--output")


def choose_modelfile_path(gguf_file: Path, overwrite: bool) -> Path:
    """`Modelfile`, unless that is someone else's, another export's, or was edited."""
    paths = [gguf_file.with_name("Modelfile"), gguf_file.with_suffix(".Modelfile")]
    own = [path for path in paths if _is_untouched(path, gguf_file)]
    if usable := own + [path for path in paths if not path.exists()]:
        return usable[0]
    if overwrite:
        return paths[1]
    raise not_ours(paths[1], "--output")


def signed(modelfile: bytes, gguf_file: Path) -> bytes:
    """Under a comment by which a later export knows it."""
    checksum = zlib.crc32(gguf_file.name.encode() + modelfile)
    return f"# {SIGNATURE} ({checksum:08x})\n".encode() + modelfile


def _is_untouched(path: Path, gguf_file: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return content == signed(content.partition(b"\n")[2], gguf_file)
