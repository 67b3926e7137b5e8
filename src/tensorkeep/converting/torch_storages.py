"""Lays torch tensors out in storages, with their ties, views and strides, and spells them for a pickle."""

import math
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorkeep import dtypes, strides
from tensorkeep.arrays.base import UnstorableError
from tensorkeep.converting.pickling import Name, Raw
from tensorkeep.converting.streamed import Streamed
from tensorkeep.dtypes import DType
from tensorkeep.format.manifest import View
from tensorkeep.strides import Shape
from tensorkeep.transfer.sequence import Part, size_of
from tensorkeep.transfer.writes import Content
from tensorkeep.tree import sharing

# torch's typed storages, with the bytes that each counts as one element. Its newer dtypes have none.
_TYPED = {
    "float64": ("Double", 8),
    "float32": ("Float", 4),
    "float16": ("Half", 2),
    "bfloat16": ("BFloat16", 2),
    "int64": ("Long", 8),
    "int32": ("Int", 4),
    "int16": ("Short", 2),
    "int8": ("Char", 1),
    "uint8": ("Byte", 1),
    "bool": ("Bool", 1),
    "complex128": ("ComplexDouble", 16),
    "complex64": ("ComplexFloat", 8),
    "qint8": ("QInt8", 1),
    "quint8": ("QUInt8", 1),
    "qint32": ("QInt32", 4),
    "quint4x2": ("QUInt4x2", 1),
    "quint2x4": ("QUInt2x4", 1),
}
_NOT_IN_TORCH = {
    *(f"float8_{kind}" for kind in ("e3m4", "e4m3", "e4m3b11fnuz", "e5m3fnu")),
    *(f"float{kind}" for kind in ("4_e2m1fn", "6_e2m3fn", "6_e3m2fn")),
}


class Placed(NamedTuple):
    """A tensor in its storage. The offset and the strides count elements."""

    key: Hashable
    content: Content
    dtype: str | None  # of the storage, or None for an untyped one
    offset: int
    strides: Shape


def has_dtype(dtype: DType) -> bool:
    return dtype.name in dtypes.NAMED and dtype.name not in _NOT_IN_TORCH


class Storages:
    def __init__(self, arrays: Mapping[int, Streamed]) -> None:
        self.records: list[Sequence[Part]] = []  # of those that the pickle has named, in that order
        self._numbers: dict[Hashable, int] = {}
        self.placed: dict[int, Placed] = {}
        indices = list(arrays)
        for number, storing in enumerate(sharing.plan(list(arrays.values()))):
            views = {indices[at]: view or storing.stored.whole() for at, view in storing.views.items()}
            shared = {index: view for index, view in views.items() if storing.stored.strides is None and _fits(view)}
            kinds = {view.dtype for view in shared.values()}
            # A storage has one dtype. Tensors that see its bytes in several ways each say their own.
            typed = len(kinds) == 1 and kinds <= set(_TYPED)
            for index, view in shared.items():
                itemsize = arrays[index].dtype.itemsize
                dtype = view.dtype if typed and storing.content.nbytes % itemsize == 0 else None
                steps = tuple(step // itemsize for step in view.strides)
                self.placed[index] = Placed(number, storing.content, dtype, view.offset // itemsize, steps)
            self.placed.update({index: alone(arrays[index]) for index in views if index not in shared})

    def refer(self, key: Hashable, dtype: str | None, parts: Sequence[Part]) -> Raw:
        """A storage's persistent id. Each is on the CPU, so that the file loads on any machine."""
        if dtype is not None and dtype not in _TYPED:
            raise UnstorableError(f"a typed storage of {dtype}")
        number = self._numbers.setdefault((key, dtype), len(self.records))
        if number == len(self.records):
            self.records.append(parts)
        cls = Name("torch", f"{_TYPED[dtype][0]}Storage") if dtype else Name("torch.storage", "UntypedStorage")
        count = size_of(parts) // (_TYPED[dtype][1] if dtype else 1)
        return Raw([pickle.BINPERSID], [("storage", cls, str(number), "cpu", count)])


def storage_dtype(dtype: DType) -> str | None:
    return dtype.name if dtype.name in _TYPED else None


def alone(array: Streamed) -> Placed:
    """In a storage that only its ties share: with its own strides if they leave no gap, and else in C order."""
    itemsize, shape = array.dtype.itemsize, array.shape
    axes = sorted((axis for axis in range(len(shape)) if array.strides[axis]), key=lambda axis: -array.strides[axis])
    lengths, steps = tuple(shape[axis] for axis in axes), tuple(array.strides[axis] for axis in axes)
    dense = math.prod(shape) and strides.in_whole_elements(array.strides, itemsize)
    if dense and strides.is_c_order(lengths, steps, itemsize):
        content, steps = array.with_axes(axes), tuple(step // itemsize for step in array.strides)
    else:
        content, steps = array, strides.c_strides(shape, 1)
    return Placed(array.geometry, content, storage_dtype(array.dtype), 0, steps)


def _fits(view: View) -> bool:
    return strides.in_whole_elements((view.offset, *view.strides), dtypes.lookup(view.dtype).itemsize)
