"""The files of a checkpoint that is a folder. A name that comes from a file never leads out of that folder."""

import json
import re
from contextlib import closing
from typing import Any

from tensorkeep.errors import CorruptError, LimitError, quote
from tensorkeep.format import limits
from tensorkeep.memory import Bytes
from tensorkeep.stores.base import Reader, Store
from tensorkeep.transfer.prefix import Prefix

# What a store raises for a name that is not a file's, or not a folder's.
ABSENT = (FileNotFoundError, NotADirectoryError)
_LONGEST_NAME, _LONGEST_PATH = 255, 1024


class NoFile(Reader):
    """Stands for the index of a folder whose source holds none open."""

    size = 0
    parallel = True

    def read(self, offset: int, into: Bytes, *, direct: bool = False) -> int:
        return 0

    def close(self) -> None:
        """Nothing is open."""


def inside(name: str) -> list[str]:
    """The parts of a relative path, with either system's separator."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    leaves = ".." in parts or name.startswith(("/", "\\")) or any(re.match("[A-Za-z]:", part) for part in parts)
    if leaves or not parts or not name.isprintable():
        raise CorruptError(
            f"it names the file {quote(name)}, which is not within its own folder. Only files inside it are read."
        )
    if len(name.encode()) > _LONGEST_PATH or max(len(part.encode()) for part in parts) > _LONGEST_NAME:
        raise CorruptError(f"it names the file {quote(name)}, which is too long to be one.")
    return parts


def listing(store: Store) -> list[str]:
    """Nothing, if this is not a folder."""
    try:
        return sorted(store.names())
    except ABSENT:
        return []


def whole(prefix: Prefix, name: str) -> bytes:
    """All of a file that is an index."""
    size = prefix.reader.size
    if size is None:
        size = len(prefix.first(limits.HEADER_BYTES + 1))
    if size > limits.HEADER_BYTES:
        raise LimitError(f"{quote(name)} has more than {limits.HEADER_BYTES:,} bytes, which is the limit for an index.")
    return bytes(prefix.first(size))


def read(store: Store, name: str) -> bytes:
    try:
        with closing(store.open(name)) as reader:
            return whole(Prefix(reader), name)
    except ABSENT:
        raise CorruptError(f"the file {quote(name)} is missing. Copy the whole folder again.") from None


def parse_json(text: bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{quote(name)} is not valid JSON ({str(error)[:200]!a}). Use another copy of it.") from None
