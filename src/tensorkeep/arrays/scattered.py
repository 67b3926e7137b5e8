"""A tensor of which this process holds only some boxes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tensorkeep import arrays, strides
from tensorkeep.arrays.base import Array, Region, UnstorableError
from tensorkeep.arrays.lazy import Lazy
from tensorkeep.dtypes import DType
from tensorkeep.format.manifest import Cuts, Tensor
from tensorkeep.memory import Bytes
from tensorkeep.strides import Shape


class Held(NamedTuple):
    cell: int  # in the grid, if there is one
    region: Region
    tensor: Any
    array: Array


class Scattered(Array):
    """`cuts` is None if only the boxes of all ranks together tell how it is divided. Ties have one `identity`."""

    has_span = False

    def __init__(
        self, node: Tensor, dtype: DType, shape: Shape, cuts: Cuts | None, held: Sequence[Held], identity: Hashable
    ) -> None:
        space = None if identity is None else (identity, dtype, shape, cuts)
        super().__init__(node, dtype, shape, strides.c_strides(shape, dtype.itemsize), space, 0)
        self.cuts = cuts
        self.held = held

    def whole(self) -> Array | None:
        """The plain array, if nothing cuts it and it is here."""
        if self.cuts != () or not self.held:
            return None
        self.held[0].array.node = self.node
        return self.held[0].array

    def fill(self, start: int, out: Bytes) -> None:
        raise AssertionError("a scattered tensor is written box by box")


class Boxes:
    """For plug-ins: a leaf of a state or a target that stands for a tensor, given as the boxes that are here.

    Each is its offsets, and a dense tensor. In a state, that may be a `Lazy`.
    """

    def __init__(self, shape: Shape, dtype: DType, boxes: Sequence[tuple[Shape, Any]], framework: str = "torch"):
        self.shape, self.dtype, self.boxes, self.framework = tuple(shape), dtype, boxes, framework

    def describe(self) -> Scattered:
        held = [Held(0, Region(tuple(at), tuple(part.shape)), part, _dense(part)) for at, part in self.boxes]
        for one in held:
            axes = zip(*one.region, self.shape, strict=False)
            inside = not math.prod(one.region.shape) or all(0 <= at <= whole - length for at, length, whole in axes)
            if one.array.dtype != self.dtype or {*map(len, one.region)} != {len(self.shape)} or not inside:
                raise UnstorableError(
                    f"its piece of {one.array.dtype.label} {one.region.shape} at {one.region.offsets} does not lie "
                    f"within {self.dtype.label} {self.shape}"
                )
        is_whole = [one.region for one in held] == [Region.whole(self.shape)] or not self.shape
        return Scattered(Tensor(0, self.framework), self.dtype, self.shape, () if is_whole else None, held, None)


def describe(value: Any) -> Scattered | None:
    """None for any value but a tensor that ranks share. Raises `UnstorableError`."""
    if type(value) is Boxes:
        return value.describe()
    adapter = arrays.owner_of(value)
    found = adapter.scattered(value) if adapter else None
    assert found is None or isinstance(found, Scattered)
    return found


def _dense(part: Any) -> Array:
    if isinstance(part, Lazy):
        return part._describe()
    adapter = arrays.owner_of(part)
    if array := adapter.target(part) if adapter else None:
        return array
    raise UnstorableError(f"one of its pieces is a {type(part).__name__}, and not a plain, dense tensor")
