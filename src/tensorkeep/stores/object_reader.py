"""Reads one version of an object by ranges. Each reply says which version it is of, and any other is refused."""

import io
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.memory import Bytes
from tensorkeep.stores.base import Reader, ReplacedError
from tensorkeep.stores.client import Client
from tensorkeep.stores.failures import OutOfRangeError

# Parsers ask for a few bytes at a time. What is fetched for them doubles for as long as they walk on, either way.
_LEAST_AHEAD, _MOST_AHEAD = 16 << 10, 4 << 20
_SMALL = 128 << 10
_LARGEST_REQUEST = 16 << 20  # obstore holds a copy of it
_NOTHING: tuple[int, Bytes] = (0, np.empty(0, np.uint8))


def version_of(meta: Any) -> Hashable:
    return meta["e_tag"] or meta["last_modified"], meta["size"]


class ObjectReader(Reader):
    parallel = True
    distant = True
    size: int

    def __init__(self, client: Client, key: str, store: Any, path: str) -> None:
        """`path` is the key as obstore's `store` knows it. It opens with a GET, as a signed URL allows no HEAD."""
        self._call, self._store, self._path = partial(client.call, key), store, path
        try:
            meta, data = self._call(partial(self._get, {"range": (0, _LEAST_AHEAD)}))
        except OutOfRangeError:  # it is empty
            meta, data = self._call(partial(self._get, {}))
        self.size, self._version = meta["size"], version_of(meta)
        self._window = (0, data)  # replaced whole, so that threads need no lock

    def read(self, offset: int, into: Bytes, *, direct: bool = False) -> int:
        count = max(0, min(len(into), self.size - offset))
        start, held = self._window
        if start <= offset and offset + count <= start + len(held):
            into[:count] = held[offset - start :][:count]
        elif 0 < count < _SMALL:
            is_near = start - _SMALL <= offset <= start + len(held) + _SMALL
            least = max(count, _LEAST_AHEAD)
            size = max(least, min(2 * len(held), _MOST_AHEAD) if is_near else 0)
            start = max(0, offset + least - size) if offset < start else offset
            held = self._range(start, min(self.size, start + size))
            into[:count], self._window = held[offset - start :][:count], (start, held)
        else:
            for at in range(0, count, _LARGEST_REQUEST):
                stop = min(count, at + _LARGEST_REQUEST)
                into[at:stop] = self._range(offset + at, offset + stop)
        return count

    def forget(self) -> None:
        self._window = _NOTHING

    def close(self) -> None:
        self.forget()

    def _range(self, start: int, stop: int) -> Bytes:
        try:
            meta, data = self._call(partial(self._get, {"range": (start, stop)}))
        except (FileNotFoundError, OutOfRangeError):
            meta = None
        if meta is None or version_of(meta) != self._version:
            raise ReplacedError("it was replaced or deleted while it was being read. Open it again.")
        return data

    def _get(self, options: dict[str, Any]) -> tuple[Any, Bytes]:
        reply = self._store.get(self._path, options=options)
        return reply.meta, np.frombuffer(reply.bytes(), np.uint8)


class Download(io.RawIOBase):
    """A whole file as a pipe, from a web server that sends no parts."""

    def __init__(self, client: Client, key: str) -> None:
        self._call, store = partial(client.call, key), client.web_file(key)
        self._parts = self._call(lambda: store.get("").stream(1 << 20))
        self._held = memoryview(b"")

    def readinto(self, into: Any) -> int:
        self._held = self._held or memoryview(self._call(lambda: next(self._parts, b""), again=False))
        count = min(len(into), len(self._held))
        into[:count], self._held = self._held[:count], self._held[count:]
        return count
