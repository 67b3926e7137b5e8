"""A torch process group. Its board is the key-value store that it was set up through."""

import os
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from tensorkeep.errors import require_release
from tensorkeep.groups.base import Group

_KEYS_AT_ONCE = 256
_boards: "weakref.WeakKeyDictionary[Any, _Board]" = weakref.WeakKeyDictionary()  # by process group


class TorchGroup(Group):
    def __init__(self, group: Any) -> None:
        require_release(torch, 2, 10)
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self._device = torch.device(dist.distributed_c10d._get_object_coll_device(group))
        store = group.get_group_store()
        self.board = _boards.get(group) or _boards.setdefault(group, _Board(store))
        options = getattr(group._get_backend(self._device), "options", None)  # which MPI lacks
        self.timeout = getattr(options, "_timeout", store.timeout).total_seconds()

    def fresh_name(self) -> str:
        """Random, since a store outlives the workers that torchrun restarts."""
        name = torch.tensor(list(os.urandom(8)), dtype=torch.uint8, device=self._device)
        dist.broadcast(name, group=self._group, group_src=0)
        return bytes(name.tolist()).hex()

    def any(self, flag: bool) -> bool:
        value = torch.tensor([flag], dtype=torch.int32, device=self._device)
        dist.all_reduce(value, dist.ReduceOp.MAX, self._group)
        return bool(value.item())


class _Board:
    def __init__(self, store: Any) -> None:
        """With a connection of its own: torch holds the group's for as long as the caller's thread waits on it."""
        self._store = store
        with suppress(AttributeError, RuntimeError):  # an older torch, or a store written in Python, has no clone
            self._store = store.clone()

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def get(self, keys: list[str]) -> list[bytes]:
        batches = (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))
        return [value for batch in batches for value in self._store.multi_get(batch)]

    def count(self, key: str) -> int:
        return int(self._store.add(key, 1))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)
