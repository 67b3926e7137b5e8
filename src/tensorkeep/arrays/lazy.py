"""Tensors that are made on demand, so that a state larger than memory can pass through a save."""

import copy
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorkeep import arrays, dtypes, strides
from tensorkeep.arrays.base import Array, UnstorableError
from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.format.forms import Form
from tensorkeep.format.manifest import Tensor
from tensorkeep.memory import Bytes
from tensorkeep.strides import Shape


class Lazy:
    """A tensor that `make()` returns when it is needed.

    A save calls `make` on the caller's thread, for one tensor at a time, and lets go of each before
    it makes the next. `make` must be repeatable: a save to a file object calls it twice.
    `framework` is the one that the tensor will load in.
    """

    _attributes: dict[str, Any] | None = None  # those of a saved torch tensor, for a save to keep

    def __init__(self, shape: Iterable[int], dtype: Any, make: Callable[[], Any], framework: str = "numpy") -> None:
        self._shape = tuple(map(operator.index, shape))
        if min(self._shape, default=0) < 0:
            raise ValueError(f"a shape cannot be negative: {self._shape}")
        if not callable(make):
            raise TypeError(f"make must be a function that returns the tensor, not {type(make).__name__}")
        arrays.check_framework(framework)
        self._dtype = dtypes.parse(dtype)
        self._make = make
        self._framework = framework

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> str:
        """A name, such as "bfloat16"."""
        return self._dtype.label

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def read(self) -> Any:
        """The whole tensor."""
        return self._made("a Lazy")[0]

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Without this, NumPy would wrap the `Lazy` itself in an array of objects."""
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"Lazy(shape={self.shape}, dtype={self.dtype!r})"

    def _made(self, who: str) -> tuple[Any, Array]:
        value = self._make()
        adapter = arrays.owner_of(value)
        try:
            array = adapter.target(value) if adapter else None
        except UnstorableError as error:
            raise UnsupportedError(f"cannot store what {who} made: {error}.") from None
        if array is None or array.node.device == "meta":
            found = f"a {type(value).__name__} that is not a dense tensor with values"
        elif (array.dtype, array.shape) != (self._dtype, self._shape):
            found = f"{array.dtype.label} {array.shape}"
        else:
            return value, array
        raise MismatchError(f"{who} is declared as {self.dtype} {self.shape}, but its make() returned {found}.")

    def _split(self) -> Array | Form:
        if self._attributes is None:
            return self._describe()
        bare = copy.copy(self)
        bare._attributes = None
        return Form("attributes", (bare,), state=self._attributes)

    def _describe(self) -> Array:
        steps = strides.c_strides(self._shape, self._dtype.itemsize)
        return MadeArray(self, Tensor(0, self._framework), steps)


class MadeArray(Array):
    """Holds what a `Lazy` made from its first chunk to its last, and no longer."""

    any_thread = False
    who = "a Lazy"

    def __init__(self, lazy: Lazy, node: Tensor, steps: Shape) -> None:
        super().__init__(node, lazy._dtype, lazy.shape, steps, None, 0)
        self._lazy = lazy
        self._made: Array | None = None

    def fill(self, start: int, out: Bytes) -> None:
        self._made = self._made or self._lazy._made(self.who)[1]
        self._made.fill(start, out)
        if start + len(out) == self.nbytes:
            self.let_go()

    def let_go(self) -> None:
        self._made = None
