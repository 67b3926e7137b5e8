"""`dtype=`: casts between floating types, a chunk at a time. A value that does not fit is an error."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes
from tensorkeep.dtypes import DType
from tensorkeep.errors import MismatchError, place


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
