"""Writes a new file, and starts it again if the store lost a part that it no longer has the bytes of."""

from contextlib import suppress
from typing import Protocol

from tensorkeep.stores.base import ResendError, Store, Writer
from tensorkeep.transfer.progress import Meter

_RESENDS = 2


class Writable(Protocol):
    """A file of any format. It may end short of `size` unless that is `exact`."""

    size: int
    exact: bool

    def write(self, writer: Writer, meter: Meter) -> None: ...


def put(store: Store, name: str, file: Writable, like: str, meter: Meter) -> None:
    """Progress counts each byte once."""
    furthest = 0

    def report(done: int, total: int) -> None:
        nonlocal furthest
        meter.advance(max(0, done - furthest))
        furthest = max(done, furthest)

    def send() -> None:
        with store.create(name, file.size, like=like, exact=file.exact) as writer:
            file.write(writer, Meter(report))

    for _ in range(_RESENDS):
        with suppress(ResendError):
            return send()
    return send()
