"""What the layers above may ask of a store."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol, TypeAlias

from tensorkeep.errors import CorruptError
from tensorkeep.memory import Bytes

IO: TypeAlias = Literal["auto", "direct", "buffered"]


class ReplacedError(CorruptError):
    """A newer save took a file away. Opening the checkpoint again cures it."""


class ResendError(OSError):
    """A part of a file was lost on its way, and nothing of it is there. Writing it again may cure it."""


class Reader(ABC):
    """One file, which stays the same file even if its name is given to another."""

    size: int | None = None  # None until a stream has ended
    parallel = False  # whether reads gain from threads; if not, they come in ascending order
    exclusive = True  # whether the checkpoint must be all of it
    distant = False  # whether each read is a request over a network, and it holds no descriptor

    @abstractmethod
    def read(self, offset: int, into: Bytes, *, direct: bool = False) -> int:
        """Fill `into`, and return the bytes read: fewer only at the end of the file.

        A direct read bypasses the page cache. Its offset, address and length are whole blocks.
        """

    def forget(self) -> None:  # noqa: B027
        """Drop what was read ahead, so that the next read asks again."""

    def is_cached(self, offset: int, size: int) -> bool | None:
        """Whether a range seems to be in memory already. None if nobody can tell."""
        return None

    def prefers_direct(self, offset: int, size: int, *, shared: bool = False) -> bool:
        """`shared` says that other processes of this machine are likely to read the same bytes."""
        return False

    def map(self) -> Bytes | None:
        """A copy-on-write mapping of the whole file, or None if this store cannot make one."""
        return None

    def finish(self, end: int) -> None:  # noqa: B027
        """The checkpoint ends here, and has been read as far as it will be."""

    @abstractmethod
    def close(self) -> None: ...


class Writer(Protocol):
    """A file being written, of a size that is known at the start: exactly, or as an upper bound."""

    @property
    def ordered(self) -> bool:
        """Whether it takes its bytes only in order, from one thread."""

    def write(self, offset: int, data: Bytes) -> None:
        """Write each byte once. Unless it is `ordered`, address and offset are equal modulo a block."""


class Draft(Protocol):
    """A file under a temporary name, marked as a live writer's until it is closed."""

    token: str  # tells this writer's files from any other's

    def begin(self) -> None:
        """Create it. Apart from making the object, so that `close` covers an interrupt at any point."""

    def open(self, size: int, *, exact: bool = True) -> Writer: ...

    def commit(self) -> None:
        """Sync it, give it its name in one step, and sync the name."""

    def close(self, files: Sequence[str] = ()) -> bool:
        """Let go of it. True if it was never given its name, and so has been removed, after `files` that it needed."""


class Claim(Protocol):
    """Ends when it is closed or dropped, or when its process dies."""

    def is_held(self) -> bool: ...

    def close(self) -> None: ...


class Store(Protocol):
    """One folder of files."""

    folder: str  # its path, or its URL without any secret
    ordered: bool  # as its writers are
    distant: bool  # as its readers are

    def names(self) -> list[str]: ...

    def names_within(self, children: Sequence[str]) -> dict[str, list[str]]:
        """The names in each of some folders within this one. One that is missing, or is a file, has none."""

    def open(self, name: str) -> Reader: ...

    def child(self, name: str) -> "Store":
        """A folder within this one, which need not exist."""

    def create(self, name: str, size: int, *, like: str, exact: bool = True) -> AbstractContextManager[Writer]:
        """A new file with the permissions of `like`, if that exists. It is synced when the block ends."""

    def draft(self, name: str) -> Draft: ...

    def draft_token(self, name: str, file: str) -> str | None:
        """The token of `file`, if that is a draft of `name`."""

    def reap(self, name: str, token: str) -> bool:
        """Remove a draft if its writer is dead. True if that writer can no longer commit."""

    def remove(self, name: str) -> None: ...

    def sync(self) -> None:
        """Make the names in the folder durable."""

    def ensure(self, *, parents: bool = False) -> AbstractContextManager[None]:
        """Make the folder if it is missing, and take it away again if the block fails and leaves it empty."""

    def remove_child(self, name: str) -> None:
        """Remove a folder within this one, if it is empty."""

    def detach(self, name: str) -> bool:
        """Remove a name, if it is only a link to somewhere else."""

    def stamp(self, name: str) -> Hashable:
        """Changes when a file is written to."""

    def link(self, name: str, other: "Store", other_name: str) -> bool:
        """Give a file of a like store a durable second name here, without sending its bytes. False if it cannot."""

    def claim(self) -> Claim | None:
        """Become the folder's one writer. None if a live one has it.

        A store that cannot tell who lives gives it to the newcomer, and None from then on to the one that had it.
        """
