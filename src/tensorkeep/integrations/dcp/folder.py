"""What the writer and the reader have in common: a place, which DCP may name later or send to another process."""

import os
from typing import Any

from tensorkeep import memory
from tensorkeep.locations import Place, StorageOptions
from tensorkeep.native import commit
from tensorkeep.stores import urls
from tensorkeep.stores.base import IO, Store, Writer
from tensorkeep.transfer.progress import Meter


class Folder:
    def __init__(self, path: str | os.PathLike[str] | None, io: IO, storage_options: StorageOptions) -> None:
        self.path: str | None = None
        self._io = io
        self._storage_options = storage_options
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[Any] | None = None) -> None:
        if checkpoint_id:
            path = os.fsdecode(checkpoint_id)
            self.path = path if urls.parse(path) else os.path.join(os.getcwd(), path)

    @property
    def checkpoint_id(self) -> str | None:
        """DCP logs it, so it has none of a URL's secrets."""
        url = urls.parse(self.path) if self.path else None
        return url.name(url.key) if url else self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[Any]) -> bool:
        return isinstance(checkpoint_id, (str, os.PathLike)) and bool(os.fspath(checkpoint_id))

    def _place(self, method: str) -> Place:
        if self.path is None:
            raise ValueError(f"give a path to {type(self).__name__}(), or to DCP as checkpoint_id=")
        return Place(self.path, method, self._io, self._storage_options)


def put(store: Store, name: str, data: bytes) -> None:
    """Replace, in one step, a small file that an engine looks for beside the checkpoint."""
    commit.write_file(store, name, _Plain(data), Meter())


class _Plain:
    exact = True

    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def write(self, writer: Writer, meter: Meter) -> None:
        block = memory.aligned(self.size)
        block[:] = memoryview(self._data)
        writer.write(0, block)
