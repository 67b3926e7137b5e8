"""The data files of an open folder. Each is checked against the manifest when it is first needed."""

import threading
from contextlib import ExitStack, closing

from tensorkeep.errors import CorruptError, quote, tensor_at
from tensorkeep.format.header import Header
from tensorkeep.format.manifest import DataFile
from tensorkeep.native import index
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores.base import Reader, ReplacedError, Store
from tensorkeep.stores.reopening import MOST_HELD_OPEN, Reopening
from tensorkeep.transfer import reads, workers
from tensorkeep.transfer.prefix import Prefix


class DataFiles:
    def __init__(self, store: Store, files: list[DataFile], checksum: str) -> None:
        """`checksum` is that of the manifest's file."""
        self._store = store
        self._files = files
        self._checksum = checksum
        self._lock = threading.Lock()
        self._readers: dict[int, Reader | None] = {}
        self._headers: dict[int, Header | CorruptError] = {}

    def hold(self) -> None:
        """Open them now, so that they stay readable even if a save replaces them."""

        def hold(number: int) -> None:
            reader = self._readers[number] = self._open(number)
            if reader:
                opened.enter_context(closing(reader))

        count = min(len(self._files), MOST_HELD_OPEN)
        threads = min(count, reads.DISTANT_THREADS) if self._store.distant else 1
        with ExitStack() as opened:
            workers.run(range(count), hold, lambda _: None, threads=threads, ahead=count)
            opened.pop_all()

    def name(self, number: int) -> str:
        return self._files[number].name

    def get(self, number: int, path: str) -> tuple[Reader, Header]:
        """`path` is that of the tensor for which it is wanted."""
        with self._lock:
            if number not in self._headers:
                try:
                    self._headers[number] = self._check(number)
                except ReplacedError:
                    raise
                except CorruptError as error:
                    self._headers[number] = error
        found, reader = self._headers[number], self._readers.get(number)
        if isinstance(found, CorruptError) or reader is None:
            raise CorruptError(f"{tensor_at(path)} is lost with data file {quote(self.name(number))}: {found}")
        return reader, found

    def close(self) -> None:
        for reader in filter(None, self._readers.values()):
            reader.close()

    def _check(self, number: int) -> Header:
        if number not in self._readers:
            has_room = len(self._readers) < MOST_HELD_OPEN
            self._readers[number] = self._open(number) if has_room else Reopening(lambda: _present(self._open(number)))
        file, reader = self._files[number], _present(self._readers[number])
        found = index.read_header(Prefix(reader))
        if found.checksum != file.checksum:
            raise CorruptError("it belongs to another checkpoint. Copy the whole folder again.")
        if found.size + found.data_size != file.size or (reader.size or 0) > file.size:
            raise CorruptError("its length is not the one recorded. Copy the whole folder again.")
        return found

    def _open(self, number: int) -> Reader | None:
        try:
            return self._store.open(self.name(number))
        except FileNotFoundError:
            pass
        try:
            replaced = index.header_of(self._store, MANIFEST).checksum != self._checksum
        except (FileNotFoundError, CorruptError):
            replaced = False
        if replaced:
            raise ReplacedError("a newer save replaced this checkpoint while it was being read. Open it again.")
        return None


def _present(reader: Reader | None) -> Reader:
    if reader is None:
        raise CorruptError("it is missing. Copy the whole folder again.")
    return reader
