"""A source: a tree, plus where the bytes of each stored tensor lie. Every format is read as one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorkeep.errors import CorruptError, quote, tensor_at
from tensorkeep.format.manifest import Manifest
from tensorkeep.stores.base import Reader
from tensorkeep.stores.base import ReplacedError as ReplacedError
from tensorkeep.transfer.crc import Crc


@dataclass(slots=True, eq=False)
class Extent:
    """A run of bytes in a file, which holds a stored tensor from `start` on."""

    path: str  # for messages
    reader: Reader
    offset: int
    size: int
    chunk_size: int
    digests: bytes | None  # of its chunks, in a format that has them
    start: int = 0
    file: str = ""  # for messages, in a folder
    is_shard: bool = False
    crc: Crc | None = None  # in a format that has one for all of it instead
    bounds: list[int] | None = None  # if it is compressed: where its chunks start and end, from `offset`

    @property
    def stored_size(self) -> int:
        return self.size if self.bounds is None else self.bounds[-1]

    def parts(self) -> "Iterator[Extent]":
        """The runs of bytes that it stands for."""
        yield self

    def check_present(self) -> "Extent":
        size = self.reader.size
        if self.size and size is not None and self.offset + self.stored_size > size:
            raise self.cut_short()
        return self

    def cut_short(self) -> CorruptError:
        file = f"data file {quote(self.file)}" if self.file else "the file"
        return CorruptError(f"{tensor_at(self.path)} is incomplete, because {file} is cut short.")

    def damaged(self, start: int, stop: int) -> CorruptError:
        file = f" in {quote(self.file)}" if self.file else ""
        return CorruptError(
            f"{tensor_at(self.path)} is damaged{file} "
            f"(bytes {self.start + start} to {self.start + stop} fail their checksum)."
        )


class OwnValues(NamedTuple):
    """Which nodes of a distributed checkpoint are what single ranks saved for themselves."""

    first: int  # every node from this one on
    marked: set[int]  # those that stand where a `PerRank` did
    vacant: set[int]  # those of them for which this rank saved nothing


class Source(ABC):
    """An open checkpoint whose manifest has passed its check."""

    format: str
    has_checksums: bool
    metadata: dict[str, str]
    manifest: Manifest
    identity = ""  # equal for copies of one checkpoint, in a format that can tell
    ranks = 1  # how many saved it
    own_values = OwnValues(1 << 63, set(), set())
    surveyed = slice(None)  # which of its stored tensors `all_extents` covers

    def __init__(self, name: str, reader: Reader, end: int) -> None:
        self.name = name
        self.reader = reader  # of the file that holds the index
        self.end = end
        self.closed = False

    @abstractmethod
    def extents(self, stored: int) -> list[Extent]:
        """Where a stored tensor lies, in order. Raises `CorruptError` if the bytes are not all there."""

    def narrow(self, wanted: Callable[[str], bool], rank: int | None) -> None:  # noqa: B027
        """Before `manifest` is used: read ranks' own values only at wanted paths, and of one rank or as lists."""

    def all_extents(self) -> Iterator[Extent | CorruptError]:
        """All that the files hold, and what keeps any of it from being found."""
        for stored in range(len(self.manifest.tensors))[self.surveyed]:
            try:
                for extent in self.extents(stored):
                    yield from extent.parts()
            except ReplacedError:
                raise
            except CorruptError as damage:
                yield damage

    def check_length(self) -> None:
        """Refuse a file that is shorter or longer than its index says."""
        size = self.reader.size
        if size is not None and size < self.end:
            raise CorruptError(
                f"the file is cut short: it has {size:,} of {self.end:,} bytes{self._first_loss()}. "
                "Copy it again; tensors before the cut can still be read with only=[...]."
            )
        if size is not None and size > self.end and self.reader.exclusive:
            raise CorruptError(
                f"{size - self.end:,} bytes follow the end of the checkpoint. "
                "To read checkpoints that were written one after another, pass an open file."
            )

    def finish(self) -> None:
        """Leave a file object at the checkpoint's end."""
        self.reader.finish(self.end)

    def close(self) -> None:
        self.closed = True
        self.reader.close()

    def _first_loss(self) -> str:
        for stored in range(len(self.manifest.tensors)):
            try:
                self.extents(stored)
            except CorruptError as error:
                return f", and {str(error).partition(', because')[0]}"
        return ""
