"""Classes outside the closed table, where a load can import them."""

import collections
import dataclasses
import enum

import numpy as np
import torch
from torch.utils._pytree import tree_map

CALLS = []
Point = collections.namedtuple("Point", "x y")


class Color(enum.Enum):
    RED = 1
    GREEN = 2
    BLUE = 3


@dataclasses.dataclass
class Config:
    name: str
    weights: object = None


@dataclasses.dataclass(frozen=True)
class Frozen:
    name: str


class Slotted:
    __slots__ = ("a", "b")


class History(list):
    pass


class Registry(dict):
    pass


class Keyworded:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


def record(*args):
    CALLS.append(args)
    return "built"


class Trap:
    def __reduce__(self):
        return record, ("sprung",)


class ArrayDataset(torch.utils.data.Dataset):
    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays)

    def __getitem__(self, index):
        return self.arrays[index][-4:]


class Tagged(torch.Tensor):
    pass


class TaggedArray(np.ndarray):
    pass


class Quantized(torch.Tensor):
    """A wrapper subclass, as quantization libraries make them."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        def unwrap(value):
            return value.codes * value.scale if isinstance(value, cls) else value

        return func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs or {}))


class WithExtraState(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
