"""Finds NaN and infinity: in tensors, in long lists and in single numbers. It reads a block at a time."""

import cmath
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes
from tensorkeep.arrays import cast
from tensorkeep.dtypes import DType
from tensorkeep.errors import CorruptError
from tensorkeep.format import paths
from tensorkeep.format.manifest import Blob, Tensor, View
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import ReplacedError, Source
from tensorkeep.tree import ranges, summary

_AT_ONCE = 1 << 18  # elements, whose copies then stay in the CPU's cache


class NotFinite(NamedTuple):
    path: str
    nan: int
    infinite: int
    elements: int


def search(source: Source, meter: Meter, *, damaged: bool) -> list[NotFinite]:
    """A tied tensor is named by its first path. If the source is `damaged`, what cannot be read is passed over."""
    manifest, found = source.manifest, []
    runs: dict[tuple[int, View], str] = {}
    for visit in paths.walk(manifest.nodes, manifest.root):
        node = manifest.nodes[visit.node]
        if isinstance(node, (Tensor, Blob)):
            view = manifest.view(node) if type(node) is Tensor else manifest.tensors[node.stored].whole()
            if _has_floats(dtypes.lookup(view.dtype)):
                runs.setdefault((node.stored, view), visit.path)
        elif type(one := summary.number_of(manifest.nodes, visit.node)) in (float, complex) and not cmath.isfinite(one):
            found.append(NotFinite(visit.path, int(cmath.isnan(one)), int(not cmath.isnan(one)), 1))
    ranges.check_passes([source], (ranges.as_stored(view)[0][0] for _, view in runs))
    meter.expect(sum(math.prod(view.shape) * dtypes.lookup(view.dtype).itemsize for _, view in runs))
    for (stored, view), path in runs.items():
        try:
            nan, infinite = _count(source, stored, view, meter)
        except CorruptError as error:
            if isinstance(error, ReplacedError) or not damaged:
                raise
            continue
        if nan or infinite:
            found.append(NotFinite(path, nan, infinite, math.prod(view.shape)))
    return found


def _has_floats(dtype: DType) -> bool:
    if dtype.name in dtypes.NAMED:
        return "float" in dtype.name or "complex" in dtype.name
    return any(True for _ in _floats(np.empty(0, f"V{dtype.itemsize}"), dtype)) if dtype.itemsize else False


def _floats(raw: NDArray[Any], dtype: DType) -> Iterator[NDArray[Any]]:
    """Of records, each field."""
    if (values := cast.numbers(raw, dtype)) is not None:
        yield from [values] if values.dtype.kind in "fc" else []
    elif (described := dtypes.to_numpy(dtype)) is not None:
        for name in described.names or ():
            field = np.ascontiguousarray(raw.view(described)[name]).reshape(-1)
            yield from (
                _floats(field.view(f"V{field.itemsize}"), dtypes.from_numpy(field.dtype)) if field.itemsize else ()
            )


def _count(source: Source, stored: int, view: View, meter: Meter) -> tuple[int, int]:
    (view,), repeats = ranges.as_stored(view)
    dtype, nan, infinite = dtypes.lookup(view.dtype), 0, 0
    for block in ranges.blocks(source, stored, view, ranges.block_length(view)):
        for at in range(0, len(block), _AT_ONCE):
            with np.errstate(all="ignore"):
                for values in _floats(block[at : at + _AT_ONCE], dtype):
                    if bad := len(values) - int(np.count_nonzero(np.isfinite(values))):
                        count = int(np.count_nonzero(np.isnan(values)))
                        nan, infinite = nan + count, infinite + bad - count
        meter.advance(block.nbytes * repeats)
    return nan * repeats, infinite * repeats
