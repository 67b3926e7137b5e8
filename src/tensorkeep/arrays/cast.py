"""`dtype=`: casts between floating types, a chunk at a time. A value that does not fit is an error."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes
from tensorkeep.dtypes import DType
from tensorkeep.errors import MismatchError, place
from tensorkeep.memory import Bytes
from tensorkeep.transfer.writes import Content

_PAIRS = {"complex32": "float16", "bcomplex32": "bfloat16"}


def parse_target(value: Any) -> DType:
    dtype = dtypes.parse(value)
    if not dtype.is_wide_float and not (dtype.tag or "").startswith(("F8_E4", "F8_E5")):
        raise ValueError(f"dtype= casts floats to another floating type, and {dtype.label} is not one that it can")
    return dtype


def caster(source: DType, target: DType, path: str) -> Callable[[NDArray[Any], NDArray[Any]], None]:
    """A function that casts raw elements into raw elements, rounding to nearest even."""
    before, after = dtypes.to_numpy(source), dtypes.to_numpy(target)
    assert before is not None and after is not None
    # Exact, and the one type that every narrower one can be cast to and from.
    wide = np.float64 if source.itemsize == 8 else np.float32

    def cast(into: NDArray[Any], raw: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            values = raw.view(before).astype(wide, copy=False)
            result = values.astype(after)
            lost = ~np.isfinite(result)
            if lost.any() and (lost := lost & ~np.isnan(values) & (result.astype(wide) != values)).any():
                raise MismatchError(
                    f"{place(path)} holds {values[lost].flat[0]}, which overflows {target.name}. Choose a wider dtype=."
                )
        into.view(after)[...] = result

    return cast


class Cast(Content):
    """Another content's elements, cast as they are drawn."""

    def __init__(self, content: Content, source: DType, target: DType, path: str) -> None:
        self._content = content
        self._sizes = source.itemsize, target.itemsize
        self._cast = caster(source, target, path)
        self.nbytes = content.nbytes // source.itemsize * target.itemsize
        self.any_thread = content.any_thread

    def fill(self, start: int, out: Bytes) -> None:
        before, after = self._sizes
        raw = np.empty(len(out) // after * before, np.uint8)
        self._content.fill(start // after * before, raw)
        self._cast(out.view(f"V{after}"), raw.view(f"V{before}"))


def numbers(raw: NDArray[Any], dtype: DType) -> NDArray[Any] | None:
    """Flat raw elements as the same numbers, in a type that NumPy computes with. None if they are not numbers."""
    if dtype.name in _PAIRS:
        halves = numbers(raw.view("V2"), dtypes.NAMED[_PAIRS[dtype.name]])
        assert halves is not None
        return halves.astype(np.float32, copy=False).view(np.complex64)
    if dtype.name == "bfloat16":  # the upper half of a float32
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype.name == "bool":
        return np.minimum(raw.view(np.uint8), 1)
    found = dtypes.to_numpy(dtype)
    if found is not None and found.type.__module__ == "ml_dtypes":
        return np.asarray(raw.view(found), np.float32)
    return raw.view(found) if found is not None and found.kind in "iufc" else None
