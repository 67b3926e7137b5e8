"""A save with torch's meaning. A value that torch can store never stops a run, and one that it cannot harms no file."""

import os
import pickle
from concurrent.futures import Future
from typing import Any

import torch

from tensorkeep.arrays import torch_kinds
from tensorkeep.arrays.torch_adapter import ADAPTER
from tensorkeep.errors import UnsupportedError, naming, warn
from tensorkeep.integrations.torch import stock
from tensorkeep.integrations.torch.settings import Settings
from tensorkeep.stores import system
from tensorkeep.tree.encode import encode


class UnpicklableError(UnsupportedError, pickle.PicklingError):
    """What a caller of `torch.save` would catch, too."""


def write(state: Any, dest: Any, settings: Settings, *, wait: bool = True, protocol: int = 2) -> "Future[None] | None":
    """torch writes the file, at `protocol`, if the state holds something that only pickle can describe."""
    save = settings.save(dest)
    try:
        with naming(save.name):
            encoded = encode(state, as_objects=True)
    except UnsupportedError as error:
        if not _pickles(state):
            raise UnpicklableError(*error.args) from None
        reason = str(error).partition("\n")[0]
        warn(f"{reason} torch writes this file instead: in its own format, and not atomically.")
        stock.save(state, dest, pickle_protocol=protocol)
        return None
    if not wait:
        return save.start(encoded)
    save.run(encoded)
    return None


def rename(draft: str, path: str, settings: Settings) -> None:
    """For a file that was written aside, within its folder."""
    os.replace(draft, path)
    if settings.durable:
        system.sync_folder(os.path.dirname(path))


class _Rehearsal(pickle.Pickler):
    """Pickles as torch would, but leaves out the storages."""

    def persistent_id(self, obj: Any) -> int | None:
        if torch_kinds.is_dense(obj):
            ADAPTER.describe(obj)  # refuses freed memory, of which torch writes a file that it cannot load
        return 0 if torch.is_storage(obj) else None


def _pickles(state: Any) -> bool:
    """Asked first, because torch empties the old file before it finds out."""
    with open(os.devnull, "wb") as nowhere:
        try:
            _Rehearsal(nowhere, pickle.HIGHEST_PROTOCOL).dump(state)
        except Exception:  # objects refuse to be pickled with errors of every type
            return False
    return True
