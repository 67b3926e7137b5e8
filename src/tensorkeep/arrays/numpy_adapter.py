"""NumPy's dense arrays."""

from typing import Any

import numpy as np

from tensorkeep import dtypes, memory, strides
from tensorkeep.arrays import numpy_kinds
from tensorkeep.arrays.base import Adapter, Array, Block, HostArray, UnstorableError
from tensorkeep.dtypes import DType
from tensorkeep.format.forms import Form
from tensorkeep.format.manifest import Tensor, View
from tensorkeep.strides import Shape


class NumpyAdapter(Adapter):
    name = "numpy"
    kinds = numpy_kinds.KINDS

    def split(self, value: Any) -> Array | Form | None:
        try:
            return self._describe(value) if _is_plain(value) else numpy_kinds.split(value)
        except ValueError as error:
            raise UnstorableError(str(error)) from None

    def supports(self, dtype: DType) -> bool:
        return dtypes.to_numpy(dtype) is not None

    def empty(self, dtype: DType, shape: Shape, steps: Shape | None = None, device: Any = None) -> Block:
        array: Any = np.ndarray(shape, dtypes.to_numpy(dtype), strides=steps)
        return Block(memory.at(memory.address(array), array.nbytes, array), array)

    def can_view(self, view: View) -> bool:
        return True

    def view(self, block: Block, view: View) -> Any:
        dtype = dtypes.to_numpy(dtypes.lookup(view.dtype))
        if 0 in view.shape:
            return np.ndarray(view.shape, dtype)
        return np.ndarray(view.shape, dtype, block.data, view.offset, view.strides)

    def dress(self, tensor: Any, node: Tensor) -> Any:
        if not node.big_endian:
            return tensor
        swapped = tensor.dtype.newbyteorder(">")
        if strides.may_overlap_itself(tensor.shape, tensor.strides, tensor.itemsize):
            return tensor.astype(swapped)
        return tensor.byteswap(inplace=True).view(swapped)

    def target(self, value: Any) -> Array | None:
        return self._describe(value) if _is_plain(value) else None

    def is_writable(self, tensor: Any) -> bool:
        return bool(tensor.flags.writeable)

    def assign(self, tensor: Any, values: Any) -> None:
        if isinstance(tensor, np.ma.MaskedArray):
            hard = values.hardmask
            tensor.soften_mask().data[...] = values.data  # also what lies under the mask
            tensor.mask, tensor.fill_value = np.ma.getmaskarray(values), values.fill_value
            if hard:
                tensor.harden_mask()
        else:
            tensor[...] = values

    def _describe(self, array: Any) -> Array:
        dtype = array.dtype
        big_endian = dtype.byteorder == ">" and dtype.kind in "iufc" and dtype.char not in "gG"
        stored = dtypes.from_numpy(dtype.newbyteorder("=") if big_endian else dtype)
        node = Tensor(0, self.name, big_endian=big_endian)
        return HostArray(node, stored, array.shape, array.strides, memory.address(array), array)


def _is_plain(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


ADAPTER = NumpyAdapter()
