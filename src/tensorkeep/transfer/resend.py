"""Writes a new file, and starts it again if the store lost a part that it no longer has the bytes of."""

from collections.abc import Callable
from contextlib import suppress

from tensorkeep.stores.base import ResendError
from tensorkeep.transfer.progress import Meter

_RESENDS = 2


def until_sent(send: Callable[[Meter], None], meter: Meter) -> None:
    """Progress counts each byte once."""
    furthest = 0

    def report(done: int, total: int) -> None:
        nonlocal furthest
        meter.advance(max(0, done - furthest))
        furthest = max(done, furthest)

    for _ in range(_RESENDS):
        with suppress(ResendError):
            return send(Meter(report))
    return send(Meter(report))
