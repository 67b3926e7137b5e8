"""The zip that `torch.save` would have written, made from nodes alone: neither torch nor any class is imported.

Tensors are spelled with torch's own rebuilding functions, which are the ones that `weights_only=True` allows.
"""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tensorkeep import dtypes, strides
from tensorkeep.arrays.base import UnstorableError
from tensorkeep.converting import torch_storages, zips
from tensorkeep.converting.choice import Choice, cannot_hold
from tensorkeep.converting.pickling import Filled, Name, Pickler, Raw, Settled, call
from tensorkeep.converting.python_recipes import ORDERED_DICT, PythonRecipes, name_of
from tensorkeep.converting.streamed import Streamed
from tensorkeep.converting.torch_storages import Placed, Storages
from tensorkeep.dtypes import DType
from tensorkeep.errors import quote
from tensorkeep.format import paths
from tensorkeep.format.manifest import Composite
from tensorkeep.strides import Shape
from tensorkeep.transfer.sequence import Part, Sequential
from tensorkeep.tree import table

_TENSOR = Name("torch", "Tensor")
_SIZE = Name("torch", "Size")
_DEVICE = Name("torch", "device")
_NO_HOOKS = call(ORDERED_DICT)
_LAYOUT = re.compile(r"torch\.(strided|sparse_\w+|_mkldnn|jagged)")
_CONSTANT = re.compile(r"torch\.(\w+)", re.ASCII)


class _Rebuild(NamedTuple):
    """A call that makes a tensor, kept apart because torch gives a class or attributes by wrapping the two."""

    function: Name
    args: tuple[Any, ...]

    def called(self) -> Raw:
        return call(self.function, *self.args)

    def typed(self, cls: Name, state: Any) -> "_Rebuild":
        return _Rebuild(Name("torch._tensor", "_rebuild_from_type_v2"), (self.function, cls, self.args, state))


def file(choice: Choice) -> Sequential:
    for index, array in choice.arrays.items():
        if array.node.framework not in ("torch", "numpy"):  # a reader of this file may well lack that one
            choice.move(index, "torch" if torch_storages.has_dtype(array.dtype) else "numpy")
    recipes = _Recipes(choice)
    pickler = Pickler(recipes.recipe)
    data = pickler.dump(recipes.python.refer([choice.root])[0])
    if pickler.failures:
        first = {visit.node: visit.path for visit in reversed(list(paths.walk(choice.nodes, choice.root)))}
        problems = [(first.get(index, ""), why) for index, why in pickler.failures.items() if isinstance(index, int)]
        raise cannot_hold("a torch file", problems, "Leave them out with subtree= or only=, or use another format.")
    members: dict[str, Sequence[Part]] = {"data.pkl": data, "byteorder": [b"little"]}
    members |= {f"data/{number}": parts for number, parts in enumerate(recipes.storages.records)}
    members["version"] = [b"3\n"]
    return zips.archive((f"archive/{name}", parts) for name, parts in members.items())


class _Recipes:
    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self.python = PythonRecipes(choice)
        arrays = choice.arrays.items()
        self.storages = Storages({index: array for index, array in arrays if array.node.framework == "torch"})

    def recipe(self, index: int) -> Any:
        node = self._choice.nodes[index]
        is_torch = type(node) is Composite and (node.kind == "attributes" or table.framework_of(node.kind) == "torch")
        try:
            if not is_torch and index not in self.storages.placed:
                return self.python.recipe(index)
            found = self._small(node) if type(node) is Composite else None
            return found or Settled(self._tensor(index).called())
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise UnstorableError("its parts do not fit its kind") from None

    def _small(self, node: Composite) -> Any:
        args = self.python.refer(node.args)
        match node.kind, args:
            case "torch.constant", [_]:
                return _constant(self.python.value(node.args[0]))
            case "torch.Size" | "torch.device", [_]:
                return call(_SIZE if node.kind == "torch.Size" else _DEVICE, *args)
            case "torch.Generator", [device, _]:  # the state overrides the seed that comes before it
                state = self._literal(np.frombuffer(self.python.value(node.args[1]), np.uint8))
                return Filled(call(Name("torch", "Generator"), call(_DEVICE, device)), state=(0, None, state))
            case "torch.storage", [_, dtype]:
                data = self._array(node.args[0])
                name = None if dtype is None else self._constant_name(node.args[1])
                return self.storages.refer(data.geometry, name, [data])
        return None

    def _tensor(self, index: int) -> _Rebuild:
        node = self._choice.nodes[index]
        if type(node) is not Composite:
            return self._dense(index)
        args, state = self.python.refer(node.args), self.python.state(node)
        match node.kind, args:
            case "attributes", [_]:
                inner = self._tensor(node.args[0])
                if inner.function == _rebuilder("parameter"):
                    return _Rebuild(_rebuilder("parameter_with_state"), (*inner.args, state))
                return inner.typed(_TENSOR, state)
            case "torch.subclass", [_]:
                return self._tensor(node.args[0]).typed(name_of(node), state)
            case "torch.wrapper", [*layout, requires_grad]:
                parts = (name_of(node), *layout, call(_DEVICE, "cpu"), requires_grad)
                return _Rebuild(_rebuilder("wrapper_subclass"), parts).typed(name_of(node), state)
            case "torch.jagged", [values, offsets, lengths, axis]:
                fields = {"values": values, "offsets": offsets, "lengths": lengths, "_ragged_idx": axis}
                return _Rebuild(Name("torch.nested._internal.nested_tensor", "_rebuild_njt"), (fields,))
            case "torch.meta", [dtype, shape, steps, requires_grad, False]:
                return _Rebuild(_rebuilder("meta_tensor_no_storage"), (dtype, shape, steps, requires_grad))
            case _, [*_, bool(requires_grad), bool(parameter)]:
                bare = self._layout(node, args[:-2])
                if parameter:
                    return _parameter(bare, requires_grad)
                return bare.typed(_TENSOR, {"requires_grad": True}) if requires_grad else bare
        raise UnstorableError(f"a {quote(node.kind)}")

    def _layout(self, node: Composite, args: list[Any]) -> _Rebuild:
        sparse = _rebuilder("sparse_tensor")
        match node.kind, args:
            case "torch.meta", [_, _, _]:
                return _Rebuild(_rebuilder("meta_tensor_no_storage"), (*args, False))
            case "torch.sparse_coo", [indices, values, shape, coalesced]:
                return _Rebuild(
                    sparse, (_constant("torch.sparse_coo"), (indices, values, call(_SIZE, shape), coalesced))
                )
            case "torch.sparse_compressed", [major, minor, values, shape, layout]:
                return _Rebuild(sparse, (layout, (major, minor, values, call(_SIZE, shape))))
            case "torch.quantized", [_, _, _, scale, zero, axis]:
                scheme = _constant("torch.per_tensor_affine" if axis is None else "torch.per_channel_affine")
                return self._quantized(node, (scheme, scale, zero, *([] if axis is None else [axis])))
            case "torch.nested", [_]:
                parts = self._choice.nodes[node.args[0]]
                return self._nested(
                    node.args[0], list(map(self._array, parts.args if type(parts) is Composite else ()))
                )
            case "torch.mkldnn", [_]:
                return _Rebuild(Name("torch", "Tensor.to_mkldnn"), tuple(args))
        raise UnstorableError(f"a {quote(node.kind)}")

    def _dense(self, index: int) -> _Rebuild:
        array = self._array(index)
        placed, node = self.storages.placed.get(index) or torch_storages.alone(array), array.node
        storage = self.storages.refer(placed.key, placed.dtype, [placed.content])
        tensor = _strided(storage, placed, array.dtype, array.shape, node.requires_grad and not node.parameter)
        return _parameter(tensor, node.requires_grad) if node.parameter else tensor

    def _quantized(self, node: Composite, scheme: tuple[Any, ...]) -> _Rebuild:
        codes, dtype, shape = (
            self._array(node.args[0]),
            self._constant_name(node.args[1]),
            self.python.value(node.args[2]),
        )
        placed = torch_storages.alone(codes)
        steps = placed.strides if codes.shape == shape else strides.c_strides(shape, 1)  # or else they are packed
        storage = self.storages.refer(placed.key, dtype, [placed.content])
        return _Rebuild(_rebuilder("qtensor"), (storage, 0, shape, steps, scheme, False, _NO_HOOKS))

    def _nested(self, key: int, parts: list[Streamed]) -> _Rebuild:
        if len({(part.dtype, len(part.shape)) for part in parts}) != 1:
            raise UnstorableError("a nested tensor with no parts, or with parts of several kinds")
        *offsets, count = accumulate((math.prod(part.shape) for part in parts), initial=0)
        tables = [part.shape for part in parts], [strides.c_strides(part.shape, 1) for part in parts], offsets
        buffer = self._fresh(("nested", key), parts, parts[0].dtype, (count,))
        return _Rebuild(
            _rebuilder("nested_tensor"), (buffer, *(self._literal(np.array(one, np.int64)) for one in tables))
        )

    def _literal(self, values: Any) -> Raw:
        return self._fresh(object(), [values.tobytes()], dtypes.from_numpy(values.dtype), values.shape)

    def _fresh(self, key: Hashable, parts: Sequence[Part], dtype: DType, shape: Shape) -> Raw:
        kind = torch_storages.storage_dtype(dtype)
        storage = self.storages.refer(key, kind, parts)
        return _strided(storage, _Layout(kind, 0, strides.c_strides(shape, 1)), dtype, shape, False).called()

    def _array(self, index: int) -> Streamed:
        array = self._choice.arrays.get(index)
        if array is None:
            raise UnstorableError("a tensor that is made of something other than plain tensors")
        if not torch_storages.has_dtype(array.dtype):
            raise UnstorableError(f"a tensor of dtype {array.dtype.label}")
        return array

    def _constant_name(self, index: int) -> str:
        node = self._choice.nodes[index]
        if type(node) is not Composite or node.kind != "torch.constant" or not node.args:
            raise ValueError("not a constant")
        return str(self.python.value(node.args[0])).removeprefix("torch.")


class _Layout(NamedTuple):
    dtype: str | None
    offset: int
    strides: Shape


def _rebuilder(kind: str) -> Name:
    return Name("torch._utils", f"_rebuild_{kind}")


def _strided(storage: Raw, layout: Placed | _Layout, dtype: DType, shape: Shape, requires_grad: bool) -> _Rebuild:
    args = (storage, layout.offset, shape, layout.strides, requires_grad, _NO_HOOKS)
    if layout.dtype:
        return _Rebuild(_rebuilder("tensor_v2"), args)
    return _Rebuild(_rebuilder("tensor_v3"), (*args, Name("torch", dtype.name)))


def _parameter(tensor: _Rebuild, requires_grad: bool) -> _Rebuild:
    return _Rebuild(_rebuilder("parameter"), (tensor.called(), requires_grad, _NO_HOOKS))


def _constant(text: str) -> Any:
    if _LAYOUT.fullmatch(text):
        return call(Name("torch.serialization", "_get_layout"), text)
    if not (match := _CONSTANT.fullmatch(text)):
        raise UnstorableError(f"the constant {quote(text)}")
    return Name("torch", match[1])
