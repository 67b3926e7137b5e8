"""What the tree needs to know about JAX's pytrees and flax's NNX, without importing either.

A value of theirs cannot exist before they have been imported, so `sys.modules` has all that is needed.
"""

import functools
import sys
import types
from typing import Any

import numpy as np

from tensorkeep.arrays.base import UnstorableError

_BUILT_IN = ("builtins", "collections")  # JAX registers these, and the closed table has them already
_FUNCTIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, np.ufunc)
_BOOKKEEPING = ("_pytree__", "_object__")  # NNX's own attributes


def is_array(value: Any) -> bool:
    """Whether it is a JAX array, concrete or not."""
    jax = _loaded("jax", "ShapeDtypeStruct")
    return jax is not None and isinstance(value, (jax.Array, jax.ShapeDtypeStruct, getattr(jax, "Ref", ())))


def is_pytree(value: Any) -> bool:
    """Whether it is of a class that a library or the user has registered."""
    trees = _loaded("jax.tree_util", "all_leaves")
    if trees is None or type(value).__module__ in _BUILT_IN or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return False
    return not trees.all_leaves([value]) or is_module(value)


def is_module(value: Any) -> bool:
    nnx = _loaded("flax.nnx", "Pytree")
    return nnx is not None and isinstance(value, nnx.Pytree)


def is_variable(value: Any) -> bool:
    nnx = _loaded("flax.nnx", "Variable")
    return nnx is not None and isinstance(value, nnx.Variable)


def is_mutable(pytree: Any) -> bool:
    """Whether a restore fills it in place. Unflattening an NNX object would leave the caller's as it was."""
    return is_variable(pytree) or is_module(pytree) or _is_state(pytree)


def is_code(value: Any) -> bool:
    """Whether a leaf of a pytree is a function, as Equinox's activations are, and so no part of the state."""
    if not callable(value) or is_pytree(value):
        return False
    library = str(type(value).__module__).partition(".")[0]
    return isinstance(value, _FUNCTIONS) or library in ("jax", "jaxlib") or hasattr(value, "__wrapped__")


class Pytree:
    """One level of a pytree: its children by key, and the way to give it others."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        trees = sys.modules["jax.tree_util"]
        if trees.all_leaves([owner]):  # an NNX module with `pytree=False`
            self.children = {name: value for name, value in sorted(vars(owner).items()) if _holds_data(value)}
        else:
            first = iter([False])
            pairs, self._definition = trees.tree_flatten_with_path(owner, is_leaf=lambda _: next(first, True))
            self.children = {_key(trees, path[0]): child for path, child in pairs}
            if len(self.children) != len(pairs):
                raise UnstorableError("two of its children have the same key")
        if is_module(owner):  # as `nnx.state` has it, so that either can be restored from the other
            kept = ((key, child) for key, child in self.children.items() if child is not None)
            self.children = {key: child for key, child in kept if not str(key).startswith(_BOOKKEEPING)}

    def with_children(self, children: dict[Any, Any]) -> Any:
        """The owner itself if it is mutable, or else one with its static fields. The keys are its own, in order."""
        changed = {key: child for key, child in children.items() if child is not self.children[key]}
        if is_module(self.owner):
            vars(self.owner).update({str(key): child for key, child in changed.items()})
        elif _is_state(self.owner):
            self.owner.update(changed)
        elif changed:
            rebuilt = self._definition.unflatten(children.values())
            if not is_variable(self.owner):
                return rebuilt
            self.owner.update_from_state(rebuilt)  # past the hooks that `set_value` runs
        return self.owner


def _loaded(module: str, attribute: str) -> Any:
    """A module that has been imported, far enough to have an attribute."""
    found = sys.modules.get(module)
    return found if found is not None and hasattr(found, attribute) else None


def _is_state(value: Any) -> bool:
    nnx = _loaded("flax.nnx", "State")
    return nnx is not None and isinstance(value, nnx.State)


def _holds_data(value: Any) -> bool:
    def is_data(leaf: Any) -> bool:
        return is_module(leaf) or is_variable(leaf) or is_array(leaf) or isinstance(leaf, np.ndarray)

    return any(map(is_data, sys.modules["jax.tree_util"].tree_leaves(value, is_leaf=is_data)))


def _key(trees: Any, entry: Any) -> Any:
    if isinstance(entry, (trees.DictKey, trees.FlattenedIndexKey)):
        return entry.key
    if isinstance(entry, trees.GetAttrKey):
        return entry.name
    if isinstance(entry, trees.SequenceKey):
        return entry.idx
    return entry if type(entry) in (str, int) else str(entry)
