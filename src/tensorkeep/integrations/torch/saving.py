"""A save with torch's meaning. A value that torch can store never stops a run, and one that it cannot harms no file."""

import os
import pickle
import stat
import sys
from concurrent.futures import Future
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorkeep.arrays import torch_kinds
from tensorkeep.arrays.torch_adapter import ADAPTER
from tensorkeep.errors import LimitError, UnsupportedError, naming, warn
from tensorkeep.integrations.torch import stock
from tensorkeep.integrations.torch.settings import Settings
from tensorkeep.locations import Place
from tensorkeep.stores import system, urls
from tensorkeep.stores.base import Writer
from tensorkeep.transfer.progress import Meter
from tensorkeep.tree.encode import encode


class UnpicklableError(UnsupportedError, pickle.PicklingError):
    """What a caller of `torch.save` would catch, too."""


def write(state: Any, dest: Any, settings: Settings, *, wait: bool = True, protocol: int = 2) -> "Future[None] | None":
    """torch's format is written, at `protocol`, if only pickle can describe the state or it is past our limits."""
    save = settings.save(dest)
    try:
        with naming(save.name):
            encoded = encode(state, as_objects=True)
        if not wait:
            return save.start(encoded)
        save.run(encoded)
    except (UnsupportedError, LimitError) as error:  # either comes before any write
        if not _pickles(state):
            raise (UnpicklableError(*error.args) if isinstance(error, UnsupportedError) else error) from None
        if stock.is_path(dest) and urls.parse(os.fsdecode(dest)):
            raise
        reason = str(error).partition("\n")[0]
        warn(f"{reason} torch writes this file instead, in its own format.")
        write_stock(state, dest, settings, protocol=protocol)
    return None


def write_stock(state: Any, dest: Any, settings: Settings, *, protocol: int = 2) -> None:
    """In torch's format, but replaced in one step, as ours are."""
    place = Place(dest, "write", "buffered")
    place.file_writer(durable=settings.durable)(_StockFile(state, protocol), Meter())


def is_awaited(dest: Any) -> bool:
    """Whether someone will read `dest` through a handle that is open already, and would miss a new file.

    A temporary file is used so. It is empty, or this process has it open to read and write, as none of our code does.
    """
    try:
        found = os.stat(dest) if stock.is_path(dest) else None
    except (OSError, ValueError):
        return False
    if found is None or not stat.S_ISREG(found.st_mode):
        return False
    if not found.st_size:
        return True
    if sys.platform != "win32":  # where a file that is open cannot be replaced at all
        import fcntl

        for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
            with suppress(OSError):
                same = os.path.samestat(os.fstat(descriptor), found)
                if same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
                    return True
    return False


def rename(draft: str, path: str, settings: Settings) -> None:
    """For a file that was written aside, within its folder."""
    os.replace(draft, path)
    if settings.durable:
        system.sync_folder(os.path.dirname(path))


class _StockFile:
    size, exact = 0, False  # torch does not tell it beforehand

    def __init__(self, state: Any, protocol: int) -> None:
        self._state = state
        self._protocol = protocol

    def write(self, writer: Writer, meter: Meter) -> None:
        end, failures = 0, []

        def append(data: Any) -> None:
            nonlocal end
            try:
                writer.write(end, np.frombuffer(data, np.uint8))
            except OSError as error:
                failures.append(error)
                raise
            end += len(data)

        try:
            stock.save(self._state, SimpleNamespace(write=append, flush=lambda: None), pickle_protocol=self._protocol)
        except RuntimeError:
            if not failures:
                raise
        if failures:  # torch reports a full disk as an unexpected position
            raise failures[0]


class _Rehearsal(pickle.Pickler):
    """Pickles as torch would, but leaves out the storages."""

    def persistent_id(self, obj: Any) -> int | None:
        if torch_kinds.is_dense(obj):
            ADAPTER.describe(obj)  # refuses freed memory, of which torch writes a file that it cannot load
        return 0 if torch.is_storage(obj) else None


def _pickles(state: Any) -> bool:
    """Asked first, so that the error is the one that says where the value lies."""
    with open(os.devnull, "wb") as nowhere:
        try:
            _Rehearsal(nowhere, pickle.HIGHEST_PROTOCOL).dump(state)
        except Exception:  # objects refuse to be pickled with errors of every type
            return False
    return True
