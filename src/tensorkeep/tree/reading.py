"""Gathers the reads that bring stored tensors into memory that exists already, and carries them out together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes, strides
from tensorkeep.arrays.cast import caster
from tensorkeep.dtypes import DType
from tensorkeep.errors import LimitError
from tensorkeep.format.manifest import View
from tensorkeep.memory import Bytes
from tensorkeep.transfer import gather, reads
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.shards import Joined
from tensorkeep.transfer.source import Extent, Source
from tensorkeep.tree import uploads
from tensorkeep.tree.uploads import Part, Upload


class Reading:
    def __init__(self, source: Source, *, verify: bool | None = None, pinned: bool = False) -> None:
        self._source = source
        self._verify = verify
        self._pinned = pinned
        self._reads: list[reads.Read] = []
        self._uploads: list[Upload] = []
        self._finishers: list[Callable[[], object]] = []

    def into(self, stored: int, view: View, target: NDArray[Any], cast: DType | None) -> None:
        """A view's elements, into raw elements that exist already."""
        extents = self._source.extents(stored)
        dtype = dtypes.lookup(view.dtype)
        convert = caster(dtype, cast, extents[0].path) if cast else None
        straddles = convert and gather.unit_of(view) != dtype.itemsize
        if not straddles and gather.can_gather(extents, view):
            self._reads += gather.gather(extents, view, target, convert)
            return
        # All that it reaches is read first.
        low, high = view.bounds()
        with self._allocating(extents):
            data = np.empty(high - low, np.uint8)
        self._reads += gather.gather_range(extents, low, data)
        values = strides.elements(data, view.offset - low, view.shape, view.strides, dtype.itemsize)
        self._finishers.append(partial(convert or np.copyto, target, values))

    def onto(self, upload: Upload) -> None:
        """A view's elements, into a tensor whose memory the host cannot write."""
        if not getattr(upload.tensor, "is_meta", False):
            self._uploads.append(upload)

    def read(self, meter: Meter | None = None) -> None:
        # A file object is read once, in order, and so takes one window for all.
        planned = list(uploads.batches(self._uploads, uploads.WINDOW if self._source.reader.parallel else None))
        if not planned:
            self._transfer(meter)
            return
        meter = meter or Meter()
        meter.expect(sum(batch[-1].stop for batch in planned[1:]))

        def read(batch: list[Part], window: Bytes) -> None:
            for part in batch:
                self.into(part.upload.stored, part.view, part.target(window), part.upload.cast)
            self._transfer(meter if batch is planned[0] else None)
            meter.advance(0 if batch is planned[0] else batch[-1].stop)

        uploads.run(planned, read, {} if self._pinned else None)

    def _transfer(self, meter: Meter | None) -> None:
        reads.execute(self._reads, verify=self._verify is None or bool(self._verify), meter=meter)
        self._reads.clear()
        self._finishers.reverse()
        while self._finishers:  # each lets go of its staging memory before the next one runs
            self._finishers.pop()()

    @contextmanager
    def _allocating(self, extents: list[Extent]) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            # Only on a stream, in shards or when compressed has the size not been checked against the bytes present.
            if self._source.reader.size is not None and not any(e.bounds or isinstance(e, Joined) for e in extents):
                raise
            raise LimitError("it declares a tensor that is larger than this machine's memory.") from None
