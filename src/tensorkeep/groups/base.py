"""What a meeting asks of a framework's process group."""

from abc import ABC, abstractmethod
from typing import Protocol


class Board(Protocol):
    """Keys and values that all ranks share. Any thread may use it, and no call waits for another rank."""

    def set(self, key: str, value: bytes) -> None: ...

    def has(self, key: str) -> bool: ...

    def get(self, keys: list[str]) -> list[bytes]:
        """Of keys that are there."""

    def count(self, key: str) -> int:
        """Add one to a counter, and return it."""

    def delete(self, key: str) -> None: ...


class Group(ABC):
    """Its methods are collectives, and so are only for the caller's thread."""

    rank: int
    size: int
    timeout: float  # seconds
    board: Board

    @abstractmethod
    def fresh_name(self) -> str:
        """The same on every rank, and never used before on the board."""

    @abstractmethod
    def any(self, flag: bool) -> bool: ...


class Alone(Group):
    """A call without `group=`."""

    rank, size = 0, 1

    def fresh_name(self) -> str:
        return ""

    def any(self, flag: bool) -> bool:
        return flag
