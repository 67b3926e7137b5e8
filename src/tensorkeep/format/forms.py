"""Forms and kinds: how a value is taken apart into a composite node, and put together again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Form(NamedTuple):
    """A composite node, with Python values where the node has indices."""

    kind: str
    args: Sequence[Any] = ()
    items: Sequence[Any] = ()
    keys: Sequence[Any] = ()
    values: Sequence[Any] = ()
    state: Any = None
    name: str = ""


class Ints:
    """In a signature: a tuple of integers, such as a shape."""


class Kind(NamedTuple):
    """One row of the closed table.

    `make` sees only arguments that fit `signature`, which has a type or a tuple of types for each.
    A signature that ends in `...` takes any further arguments.
    """

    make: Callable[..., Any]
    signature: tuple[Any, ...] = ()
    fill: Callable[[Any, Form], object] | None = None
    immutable: bool = False  # equal values then share one node, whatever their identity

    def accepts(self, args: Sequence[Any]) -> bool:
        signature = self.signature
        if signature[-1:] == (...,):
            signature, args = signature[:-1], args[: len(signature) - 1]
        return len(args) == len(signature) and all(map(_fits, args, signature))


class UnavailableError(Exception):
    """From `make`: the value is sound, but this machine lacks what it needs. It stays opaque."""


def class_name(named: Any) -> str:
    """How a node names a class or a function."""
    return f"{named.__module__}:{named.__qualname__}"


def _fits(value: Any, expected: Any) -> bool:
    if expected is Ints:
        return type(value) is tuple and all(type(item) is int for item in value)
    return isinstance(value, expected)
