"""A data file as text, the shape of a row, and the limits on both."""

import gzip
import hashlib
import re
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.console import excerpt
from support.errors import RowError, UserError, first_line
from support.rows.names import plain_key, recognised

MAX_FILE_BYTES = 1_000_000_000
MAX_ROW_CHARS = 1_000_000
MAX_NESTING = 32
MOST_HELD = 16 * MAX_ROW_CHARS  # of one row, in search of its end, so that it can be skipped
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels. Flatten it"

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row | RowError]]  # a row, or its fault, with the line that it starts on

_LFS_POINTER = b"version https://git-lfs"


def with_plain_keys(row: Row) -> Row:
    """Only the outermost keys: those of a tool's arguments must stay as they are."""
    plain = dict(zip(map(plain_key, row), row.values(), strict=True))
    if len(plain) < len(row):
        raise repeated_key(list(map(plain_key, row)))
    return plain


def repeated_key(keys: list[str]) -> RowError:
    [(key, _)] = Counter(keys).most_common(1)
    return RowError(f'the key "{excerpt(key, 40)}" stands twice. Keep one')


def file_type(path: Path) -> str:
    """The extension in lower case, without any .gz behind it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Use part of it.")


def check_data_file(path: Path) -> None:
    if not path.exists() or path.is_dir():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Give the path of a data file.")
    check_size(path, size := path.stat().st_size)
    if 0 < size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
        raise UserError(f"{path} is only a Git LFS pointer. In its repository, run: git lfs pull")
    if path.suffix.lower() == ".gz":
        try:
            with gzip.open(path) as file:
                check_size(path, file.seek(MAX_FILE_BYTES + 1))  # unpacks, but keeps nothing
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise unreadable(path, "gzip", error) from None


def unreadable(path: Path, kind: str, error: Exception) -> UserError:
    return UserError(f"{path} does not open as {kind} ({first_line(error)}). Save it again.")


class Tally:
    """The fingerprint and the size of what has been read so far."""

    def __init__(self) -> None:
        self.digest, self.size = hashlib.sha256(), 0

    def add(self, path: Path, content: bytes) -> None:
        self.digest.update(content)
        self.size += len(content)
        check_size(path, self.size)


class TextFile:
    """Is read once, a piece at a time, so that a row over the limit is never held whole."""

    def __init__(self, path: Path) -> None:
        check_data_file(path)
        self.path, self.tally = path, Tally()
        self._unread = _pieces(path, self.tally)
        self.start = next(self._unread)
        self._ahead = deque([self.start])

    def ahead(self) -> Iterator[str]:
        """The pieces, which can then be read again."""
        yield from list(self._ahead)
        for piece in self._unread:
            self._ahead.append(piece)
            yield piece

    def pieces(self) -> Iterator[str]:
        while self._ahead:
            yield self._ahead.popleft()
        yield from self._unread

    def lines(self) -> Iterator[str]:
        """Of a line that is longer than MOST_HELD, a part is left out."""
        rest = ""
        for piece in self.pieces():
            if "\n" in piece or len(rest) <= MOST_HELD:
                # Not splitlines(), which also breaks at a U+2028 inside a string.
                *whole, rest = (rest + piece).split("\n")
                yield from whole
        if rest:
            yield rest


def _pieces(path: Path, tally: Tally) -> Iterator[str]:
    def not_text(line: int) -> UserError:
        return UserError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8 JSON Lines, JSON, CSV "
            'or text (in a spreadsheet: "CSV UTF-8").'
        )

    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    line, is_empty = 1, True
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.read(MAX_ROW_CHARS):
            if not tally.size and "\0" in piece[:2]:  # UTF-16 without a byte-order mark
                raise not_text(1)
            try:
                tally.add(path, piece.encode())
            except UnicodeEncodeError as error:  # a byte that did not decode
                raise not_text(line + piece.count("\n", 0, error.start)) from None
            line, is_empty = line + piece.count("\n"), is_empty and piece.isspace()
            if not is_empty or len(piece) == MAX_ROW_CHARS:
                yield piece
    if is_empty:
        raise UserError(f"{path} is empty. Add at least one row.")


def read_text(path: Path) -> str:
    return "".join(TextFile(path).pieces())


def is_table(path: Path, text: str) -> bool:
    """Spreadsheets save tab-separated text as .txt. A row of short names gives it away."""
    if file_type(path) != ".txt":
        return file_type(path) in (".csv", ".tsv")
    start = text[:10_000]
    if re.match(r"(\w[\w -]{0,30}\t)+\w[\w -]{0,30}\n[^\n]*\t", start):
        return True
    return any(recognised(line.split("\t")) > 1 for line in start.split("\n")[:5])
