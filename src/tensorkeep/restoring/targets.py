"""The kinds of value that a target is made of, and how each takes a new value in place."""

import argparse
import copy
import operator
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorkeep import arrays
from tensorkeep.arrays import jax_trees, scattered, torch_modules
from tensorkeep.arrays.base import Adapter, Array, UnstorableError
from tensorkeep.arrays.scattered import Boxes, Scattered
from tensorkeep.dtypes import DType
from tensorkeep.strides import Shape
from tensorkeep.trampoline import Call
from tensorkeep.tree import stateful

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, bytearray, set, frozenset)
_DICTS = (dict, OrderedDict, defaultdict, Counter)


def mapping_of(target: Any) -> dict[Any, Any] | None:
    return vars(target) if type(target) in _NAMESPACES else target if isinstance(target, dict) else None


def is_plain_mapping(target: Any) -> bool:
    """Whether a save would have stored it key by key, and not as an object."""
    return type(target) in _DICTS + _NAMESPACES


def is_sequence(target: Any) -> bool:
    return type(target) in (list, deque, tuple) or (isinstance(target, tuple) and hasattr(target, "_fields"))


def labels(sequence: Any) -> list[str]:
    return list(getattr(sequence, "_fields", map(str, range(len(sequence)))))


def is_array(target: Any) -> bool:
    return isinstance(target, (np.ndarray, Boxes)) or torch_modules.is_tensor(target)


def dense(target: Any) -> tuple[Adapter, Array] | None:
    """A target's description, if it is a tensor whose memory can take stored bytes."""
    adapter = arrays.owner_of(target) if is_array(target) else None
    try:
        array = adapter.target(target) if adapter else None
    except (UnstorableError, ValueError):
        return None
    return (adapter, array) if adapter and array else None


def locator(tensor: Any) -> Hashable:
    """Equal for a parameter and for its entry in a state dict."""
    array = found[1] if (found := dense(tensor)) else shared(tensor)
    return array.geometry if isinstance(array, Array) and array.nbytes and array.space else id(tensor)


def shared(target: Any) -> Scattered | str | None:
    """The boxes of a tensor that ranks share and that is filled in place, or why it cannot be."""
    try:
        return scattered.describe(target) if is_array(target) else None
    except UnstorableError as error:
        return str(error)


def fresh_like(model: Any, shape: Shape, dtype: DType) -> tuple[Any, Scattered]:
    """An empty tensor that ranks share as they do `model`."""
    tensor = arrays.adapter("torch").empty_like(model, shape, dtype)
    boxes = scattered.describe(tensor)
    assert boxes
    return tensor, boxes


def is_unusual(target: Any) -> bool:
    """Whether it is filled in place, but from a value that is built first."""
    return bool(generator_kind(target)) or (is_array(target) and not dense(target) and not shared(target))


def is_sparse(target: Any) -> bool:
    return "sparse" in str(getattr(target, "layout", ""))


def would_be_left_behind(target: Any, *, is_root: bool) -> bool:
    """Whether the caller would go on using a value that a restore can only replace."""
    if is_plain_mapping(target) or is_sequence(target) or type(target) in _PLAIN_VALUES:
        return False
    return is_root or _holds_model(target)


def holds_live_values(target: Any, *, in_pytree: bool = False) -> bool:
    """Whether a container holds something to fill in place or to take after, and is therefore more than data."""
    seen, pending = set(), [target]
    while pending:
        value = pending.pop()
        if type(value) in (int, float, str) or id(value) in seen:
            continue
        seen.add(id(value))
        if is_array(value) or stateful.is_stateful(value) or generator_kind(value) or _holds_model(value):
            return True
        if stateful.is_per_rank(value):
            return True
        if jax_trees.is_array(value) or jax_trees.is_pytree(value) or (in_pytree and jax_trees.is_code(value)):
            return True
        # JAX tells named tuples apart by their class, and optax has some with nothing in them.
        if isinstance(value, tuple) and hasattr(value, "_fields") and (in_pytree or not value):
            return True
        mapping = mapping_of(value)
        pending += mapping.values() if mapping is not None else value if is_sequence(value) else ()
    return False


def holds_jax_arrays(target: Any) -> bool:
    seen, pending = set(), [target]
    while pending:
        value = pending.pop()
        if jax_trees.is_array(value):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            mapping = mapping_of(value)
            pending += mapping.values() if mapping is not None else value if is_sequence(value) else ()
    return False


def detach(target: Any, ancestors: dict[int, Any]) -> Call[Any]:
    """Copy plain containers around the same leaves, so that they can be filled and the target's stay as they are."""
    if id(target) in ancestors:
        return ancestors[id(target)]
    if stateful.is_stateful(target) or not (is_plain_mapping(target) or is_sequence(target)):
        return target
    if isinstance(target, tuple):
        items = []
        for item in target:
            items.append((yield detach(item, ancestors)))
        return target if all(map(operator.is_, items, target)) else rebuild(target, items)
    made = ancestors[id(target)] = copy.copy(target)
    mapping = mapping_of(made)
    for key, item in list(enumerate(made) if mapping is None else mapping.items()):
        if type(item) not in _PLAIN_VALUES:
            (made if mapping is None else mapping)[key] = yield detach(item, ancestors)
    return ancestors.pop(id(target))


def generator_kind(value: Any) -> str | None:
    """A name that is equal for generators whose states fit each other. None for any other value."""
    cls = type(value)
    if cls is random.Random:
        return "random.Random"
    if not str(cls.__module__).startswith(("numpy.random", "torch")):
        return None
    if torch_modules.is_generator(value):
        return f"torch.Generator on {value.device.type}"
    bits = _bit_generator(value)
    return f"{cls.__name__} of {type(bits).__name__}" if isinstance(bits, np.random.BitGenerator) else None


def _set_generator(target: Any, saved: Any) -> None:
    if type(target) is random.Random:
        target.setstate(saved.getstate())
    elif torch_modules.is_generator(target):
        target.set_state(saved.get_state())
    elif isinstance(target, np.random.RandomState):
        target.set_state(saved.get_state(legacy=False))
    else:
        bits, saved_bits = _bit_generator(target), _bit_generator(saved)
        # With the seed sequence, which decides what `spawn` gives next.
        bits.__setstate__((saved_bits.state, saved_bits.seed_seq))


def fault(target: Any, value: Any) -> str | None:
    """What keeps a built value from taking the place of a generator or of an unusual tensor."""
    if getattr(value, "is_meta", False) and not getattr(target, "is_meta", False):
        return "was saved from the meta device, and has no values"
    saved, live = describe(value), describe(target)
    if saved == live and is_array(target):
        saved, live = _array_kind(value), _array_kind(target)
    return None if saved == live else f"is {saved} in the checkpoint, and {live} in the target"


def assign(target: Any, value: Any) -> Any:
    """Give a generator or an unusual tensor the state of `value`. One that cannot take it gives way."""
    adapter = arrays.owner_of(target)
    if value is not target:
        if generator_kind(target):
            _set_generator(target, value)
        elif adapter and adapter.is_writable(target) and not getattr(target, "is_meta", False):
            adapter.assign(target, value)
        else:
            return value
    return target


def refill(target: Any, value: Any) -> Any:
    """Give a mutable container the contents of `value`. Any other target gives way to `value` itself."""
    mapping, saved = mapping_of(target), mapping_of(value)
    if value is target:
        return target
    if is_plain_mapping(target) and mapping is not None and saved is not None and is_plain_mapping(value):
        mapping.clear()
        for key, item in saved.items():
            mapping[key] = item
        return target
    if type(target) is not type(value) or type(target) not in (list, deque, bytearray, set):
        return value
    if type(target) is deque and target.maxlen != value.maxlen:
        return value
    target.clear()
    (target.update if type(target) is set else target.extend)(value)
    return target


def rebuild(sequence: Any, items: list[Any]) -> Any:
    if type(sequence) is deque:
        return deque(items, sequence.maxlen)
    return tuple.__new__(type(sequence), items) if isinstance(sequence, tuple) else items


def describe(value: Any) -> str:
    if type(value) is Boxes:
        return f"{value.dtype.label} {value.shape}"
    if jax_trees.is_array(value) or (is_array(value) and not getattr(value, "is_nested", False)):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    return generator_kind(value) or f"a {type(value).__name__}{' scalar' if isinstance(value, np.generic) else ''}"


def _holds_model(target: Any) -> bool:
    parts = [*getattr(target, "__dict__", {}).values()]
    parts += target.values() if isinstance(target, dict) else target if isinstance(target, list) else ()
    tests = (torch_modules.is_module, torch_modules.is_optimizer, jax_trees.is_module)
    return any(test(part) for part in parts for test in tests)


def _array_kind(array: Any) -> str:
    return f"a {type(array).__name__}" if isinstance(array, np.ndarray) else f"a tensor of {array.layout}"


def _bit_generator(value: Any) -> Any:
    return getattr(value, "bit_generator", getattr(value, "_bit_generator", value))
