"""A draft with no file locks. The object goes straight to its name, and two empty ones say that its writer lives.

The *mark* is written once. The *pulse* is written anew as time passes. To commit, a writer writes its pulse and then
looks for its mark. To reap, another deletes the mark and then looks at the pulse. So one of them sees what the other
did, and a writer that was only paused fails where it would have named files that are gone.
"""

import errno
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import xxhash

from tensorkeep.errors import TensorkeepError
from tensorkeep.stores.base import Writer
from tensorkeep.stores.object_writer import ObjectWriter

if TYPE_CHECKING:
    from tensorkeep.stores.objects import ObjectStore

SILENCE = timedelta(minutes=30)  # after which a writer counts as dead; far longer than a request with all its retries
PULSE_SECONDS = 60.0
_NAME = re.compile(r"\..*\.([0-9a-f]{16})\.tensorkeep-(draft|pulse)", re.DOTALL)
_LONGEST_STEM = 100


class ObjectDraft:
    def __init__(self, store: "ObjectStore", name: str) -> None:
        self._store, self._name = store, name
        self.token = os.urandom(8).hex()
        self._mark, self._pulse = _names(name, self.token)
        self._writer: ObjectWriter | None = None
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._is_sent = self._is_committed = False

    def begin(self) -> None:
        self._store.put(self._mark, b"")
        self._thread = threading.Thread(target=self._beat, name="tensorkeep", daemon=True)
        self._thread.start()

    def open(self, size: int, *, exact: bool = True) -> Writer:
        self._writer = ObjectWriter(self._store.client, self._store.key(self._name), size)
        return self._writer

    def commit(self) -> None:
        assert self._writer
        if self._store.is_taken():
            raise TensorkeepError(
                "another Series has taken over this folder, so this step was not saved. "
                "Stop one of the two runs, or give each a folder of its own."
            )
        self._store.put(self._pulse, b"")
        if not self._store.head(self._mark):
            message = "Another writer took this save for dead, and has cleared it away. Save again"
            raise OSError(errno.ESTALE, message, self._store.folder)
        self._is_sent = True
        self._writer.finish()
        self._is_committed = True

    def close(self, files: Sequence[str] = ()) -> bool:
        self._closing.set()
        if self._writer:
            self._writer.close()
        if self._thread and self._thread.is_alive():
            self._thread.join()
        if self._is_sent and not self._is_committed:  # it may have arrived, or may yet, and then needs its files
            return False
        with suppress(OSError):  # at the first failure, the rest is left to be reaped
            for name in (*(() if self._is_committed else files), self._mark, self._pulse):
                self._store.remove(name)
            return not self._is_committed
        return False

    def _beat(self) -> None:
        while not self._closing.wait(PULSE_SECONDS):
            with suppress(OSError):
                self._store.put(self._pulse, b"")


def token_of(name: str, file: str) -> str | None:
    found = _NAME.fullmatch(file)
    return found[1] if found and file in _names(name, found[1]) else None


def reap(store: "ObjectStore", name: str, token: str, now: datetime | None) -> bool:
    """`now` is a time that the server's clock has passed."""
    mark, pulse = _names(name, token)

    def is_recent(found: dict[str, datetime] | None) -> bool:
        return found is not None and (now is None or now - found["last_modified"] <= SILENCE)

    try:
        if marked := store.head(mark):
            if is_recent(marked) or is_recent(store.head(pulse)):
                return False
            store.remove(mark)
        if is_recent(last := store.head(pulse)):
            return False
        if last:
            store.remove(pulse)
    except OSError:
        return False
    return True


def _names(name: str, token: str) -> tuple[str, str]:
    stem = name if len(name.encode()) <= _LONGEST_STEM else xxhash.xxh3_64_hexdigest(name.encode())
    return f".{stem}.{token}.tensorkeep-draft", f".{stem}.{token}.tensorkeep-pulse"
