"""Fills tensors on a device a window at a time, so that the host never has a whole copy of them.

With a ferry there are two pinned windows: one is read into while the other is on its way to the device.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorkeep import dtypes, memory, strides
from tensorkeep.arrays.base import Adapter
from tensorkeep.dtypes import DType
from tensorkeep.format.header import CHUNK_BYTES
from tensorkeep.format.manifest import View
from tensorkeep.memory import Bytes
from tensorkeep.strides import Box
from tensorkeep.transfer.ferry import Berth, Ferries

WINDOW = 24 * CHUNK_BYTES  # more chunks than there are threads to read them, and two still take under 256 MiB
_LINE = 64


class Upload(NamedTuple):
    stored: int
    view: View
    cast: DType | None
    adapter: Adapter
    tensor: Any

    @property
    def itemsize(self) -> int:
        return (self.cast or dtypes.lookup(self.view.dtype)).itemsize


class Part(NamedTuple):
    """A box of a tensor, and its place in a window."""

    upload: Upload
    box: Box
    view: View
    start: int
    stop: int

    def target(self, window: Bytes) -> NDArray[Any]:
        return window[self.start : self.stop].view(f"V{self.upload.itemsize}").reshape(self.view.shape)


def batches(uploads: list[Upload], limit: int | None) -> Iterator[list[Part]]:
    """A tensor that fits into a window is never cut, and any other is cut where its chunks end."""
    batch: list[Part] = []
    filled = 0
    for upload in uploads:
        count, itemsize = math.prod(upload.view.shape), upload.itemsize
        step = max(1, count if limit is None else limit // itemsize)
        for first in range(0, count, step):
            if limit and filled + min(step, count - first) * itemsize > limit:
                yield batch
                batch, filled = [], 0
            for box in strides.boxes(upload.view.shape, first, min(count, first + step)):
                view = upload.view.part(box)
                batch.append(Part(upload, box, view, filled, filled + math.prod(view.shape) * itemsize))
                filled = batch[-1].stop
            filled = memory.round_up(filled, _LINE)
    if batch:
        yield batch


def run(planned: list[list[Part]], read: Callable[[list[Part], Bytes], None], ferries: Ferries | None) -> None:
    """`read` fills a window with a batch. When this returns, every tensor has its values."""
    uploads = {id(part.upload): part.upload for batch in planned for part in batch}
    routes = {key: None if ferries is None else one.adapter.route(one.tensor, ferries) for key, one in uploads.items()}
    size, first = max(batch[-1].stop for batch in planned), next(filter(None, routes.values()), None)
    berths = [Berth(first[0].streams, size, first[1]) for _ in planned[:2]] if first else []
    plain = None if berths else memory.aligned(size)
    with ExitStack() as ending:
        for berth in berths:
            ending.callback(berth.wait)
        for number, batch in enumerate(planned):
            if plain is None:
                berth = berths[number % 2]
                berth.wait()
            window = berth.data if plain is None else plain
            read(batch, window)
            for upload, box, _, start, stop in batch:
                route = routes[id(upload)]
                with berth.queueing(route[1], route[0].marks[route[1]]) if route else nullcontext():
                    upload.adapter.upload(upload.tensor, box, window[start:stop], wait=not route)
