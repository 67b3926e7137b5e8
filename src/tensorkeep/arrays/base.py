"""What the tree asks of a framework: describe an array apart from its bytes, and allocate one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkeep import dtypes, memory, strides
from tensorkeep.dtypes import DType
from tensorkeep.format.forms import Form, Kind
from tensorkeep.format.manifest import Tensor, View
from tensorkeep.memory import Bytes
from tensorkeep.strides import Shape
from tensorkeep.transfer.ferry import Ferries, Ferry
from tensorkeep.transfer.writes import Content

HOST = "host"


class UnstorableError(Exception):
    """A value cannot be saved. The argument says why, and whoever knows its path adds that."""


class Array(Content):
    """A tensor, described. Arrays of one `space` whose addresses meet share memory."""

    has_span = True  # whether `span` can give the memory that its strides describe

    def __init__(self, node: Tensor, dtype: DType, shape: Shape, steps: Shape, space: Hashable, address: int) -> None:
        self.node = node  # still without its place in the manifest
        self.dtype = dtype
        self.shape = shape
        self.strides = steps
        self.space = space  # None for an array whose memory does not hold its stored bytes
        self.address = address  # of its first element
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.c_order = strides.is_c_order(shape, steps, dtype.itemsize)

    @property
    def geometry(self) -> Hashable:
        """Equal for arrays that are tied."""
        return self.space, self.address, self.dtype, self.shape, self.strides

    def bounds(self) -> tuple[int, int]:
        low, high = (0, self.nbytes) if self.c_order else strides.reach(self.shape, self.strides, self.dtype.itemsize)
        return self.address + low, self.address + high

    def span(self, low: int, high: int) -> Content:
        """A range of this array's space, all of which arrays that are still alive cover."""
        raise NotImplementedError


class HostArray(Array):
    """An array in this process's memory, which `owner` keeps alive."""

    def __init__(self, node: Tensor, dtype: DType, shape: Shape, steps: Shape, address: int, owner: object) -> None:
        super().__init__(node, dtype, shape, steps, None if node.big_endian else HOST, address)
        self._owner = owner

    def elements(self) -> NDArray[Any]:
        low, high = self.bounds()
        data = memory.at(low, high - low, self._owner)
        return strides.elements(data, self.address - low, self.shape, self.strides, self.dtype.itemsize)

    def fill(self, start: int, out: Bytes) -> None:
        if self.c_order:
            memory.copy(out, memory.at(self.address + start, len(out), self._owner))
        else:
            unit = math.gcd(self.dtype.itemsize, 16)
            values, flat = strides.in_units(self.elements(), unit), out.view(f"V{unit}")
            for box in strides.boxes(values.shape, start // unit, start // unit + len(flat)):
                part = values[(*box, ...)]
                flat[: part.size].reshape(part.shape)[...] = part
                flat = flat[part.size :]
        if self.node.big_endian:
            out.view(self.dtype.name).byteswap(inplace=True)

    def span(self, low: int, high: int) -> Content:
        return host_bytes(memory.at(low, high - low, self._owner))


def host_bytes(buffer: Any) -> HostArray:
    """The content of a contiguous buffer, which cannot be resized meanwhile."""
    data = np.frombuffer(buffer, np.uint8)
    return HostArray(Tensor(0, "numpy"), dtypes.BYTE, data.shape, (1,), memory.address(data), data)


class Block(NamedTuple):
    """Memory that loaded tensors lie in."""

    data: Bytes  # empty if it is on a device
    owner: Any = None  # the framework's tensor that has this memory, if one does


class Region(NamedTuple):
    """A box within a tensor."""

    offsets: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls((0,) * len(shape), shape)

    def meet(self, other: "Region") -> "Region | None":
        """The elements that are in both, if there are any."""
        offsets = tuple(map(max, self.offsets, other.offsets))
        axes = zip(offsets, *self, *other, strict=True)
        shape = tuple(
            min(at + length, other_at + other_length) - low for low, at, length, other_at, other_length in axes
        )
        return Region(offsets, shape) if min(shape, default=1) > 0 else None

    def within(self, outer: "Region") -> tuple[Any, ...]:
        """The index that picks it, as an array, from the values of a box around it."""
        axes = zip(*self, outer.offsets, strict=True)
        return (*(slice(at - origin, at - origin + length) for at, length, origin in axes), ...)

    def of(self, view: View) -> View:
        """Where its elements lie, if the tensor's lie at `view`."""
        shift = sum(at * step for at, step in zip(self.offsets, view.strides, strict=True))
        return View(view.dtype, self.shape, view.strides, view.offset + shift)


class Mould(NamedTuple):
    """What a restore must make, to take the place of an immutable array."""

    dtype: DType
    shape: Shape
    device: Any
    weak_type: bool
    prng: str
    finish: Callable[[Any], Any]  # from an array of that dtype and shape to the value for the target


class Adapter(ABC):
    name: str
    is_mutable = True
    kinds: Mapping[str, Kind]  # its rows of the closed table, each named "<framework>.<kind>"

    @abstractmethod
    def split(self, value: Any) -> Array | Form | None:
        """Take one of the framework's values apart. None leaves it to its reduce protocol."""

    @abstractmethod
    def supports(self, dtype: DType) -> bool: ...

    def refusal(self, dtype: DType) -> str | None:
        """Why values of a dtype that it supports would not arrive whole just now."""
        return None

    @abstractmethod
    def empty(self, dtype: DType, shape: Shape, steps: Shape | None = None, device: Any = None) -> Block:
        """An ordinary tensor with memory of its own. With no `device`, that is on the host."""

    @abstractmethod
    def can_view(self, view: View) -> bool: ...

    @abstractmethod
    def view(self, block: Block, view: View) -> Any: ...

    @abstractmethod
    def dress(self, tensor: Any, node: Tensor) -> Any:
        """Give a tensor that has been read the rest of what its node records."""

    def device(self, given: Any) -> Any:
        """The device that a caller means, checked before anything is read. None is the host."""
        return None

    def upload(self, tensor: Any, box: strides.Box, data: Bytes, *, wait: bool) -> None:
        """Give a box of a tensor that the host cannot write the values in `data`."""
        raise NotImplementedError

    def route(self, tensor: Any, ferries: Ferries) -> tuple[Ferry, Hashable] | None:
        """The ferry that expects a tensor's device, and that device. None if it has no ferry."""
        return None

    @abstractmethod
    def target(self, value: Any) -> Array | None:
        """Describe a value that a restore should fill. None if it is not a plain, dense tensor."""

    def scattered(self, value: Any) -> Array | None:
        """Describe a tensor that several processes share, as a `Scattered`. None for any other value."""
        return None

    def empty_like(self, model: Any, shape: Shape, dtype: DType) -> Any:
        """A tensor that is scattered as `model` is, for a restore to fill."""
        raise NotImplementedError

    @abstractmethod
    def is_writable(self, tensor: Any) -> bool: ...

    @abstractmethod
    def assign(self, tensor: Any, values: Any) -> None:
        """Copy in the values of a host tensor, for a target whose memory cannot be written directly."""

    def mark_written(self, tensor: Any) -> None:  # noqa: B027
        """The tensor's memory is about to change behind the framework's back."""

    def give_memory(self, tensors: Sequence[Any], aliases: Sequence[Any]) -> None:  # noqa: B027
        """Allocate for those of `tensors` that have no memory, and for their ties among `aliases`."""


class ImmutableAdapter(Adapter):
    """For a framework whose arrays have no views and are never written: each is made from its finished boxes."""

    is_mutable = False

    @abstractmethod
    def boxes(self, node: Tensor, shape: Shape, device: Any) -> list[Region]:
        """The distinct boxes that `device` wants in this process. Raises ValueError if it cannot cut that shape."""

    @abstractmethod
    def assemble(
        self, parts: Mapping[Region, NDArray[Any]], node: Tensor, dtype: DType, shape: Shape, device: Any
    ) -> Any:
        """The array, from the values of those boxes. It may keep their memory."""

    @abstractmethod
    def mould(self, value: Any) -> Mould:
        """Describe a concrete or abstract target. Raises ValueError for one that no array can replace."""

    def dress(self, tensor: Any, node: Tensor) -> Any:
        return self.assemble(
            {Region.whole(tensor.shape): tensor}, node, dtypes.from_numpy(tensor.dtype), tensor.shape, None
        )

    def can_view(self, view: View) -> bool:
        return False

    def view(self, block: Block, view: View) -> Any:
        raise TypeError(f"{self.name} has no views")

    def is_writable(self, tensor: Any) -> bool:
        return False

    def assign(self, tensor: Any, values: Any) -> None:
        raise TypeError(f"the arrays of {self.name} are immutable")
