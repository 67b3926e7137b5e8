"""Opens a checkpoint of ours as a source. Each index is believed only after its checksum has passed."""

import errno
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from tensorkeep import dtypes
from tensorkeep.errors import CorruptError, FormatError, quote, tensor_at
from tensorkeep.format import container, paths
from tensorkeep.format.check import check
from tensorkeep.format.header import Header
from tensorkeep.format.manifest import DataFile, Manifest, Piece, Stored, malformed
from tensorkeep.format.schedule import CircularError
from tensorkeep.native import folder, index
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores.base import Reader, Store
from tensorkeep.stores.reopening import MOST_HELD_OPEN, Reopening
from tensorkeep.transfer import reads, workers
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.source import Extent, ReplacedError, Source


class NativeSource(Source):
    format = "tensorkeep"
    has_checksums = True

    def __init__(self, name: str, prefix: Prefix, store: Callable[[], Store]) -> None:
        """`store` gives the folder that the file lies in, should it turn out to be a folder's manifest."""
        self._header = index.read_header(prefix)
        super().__init__(name, prefix.reader, self._header.size + self._header.data_size)
        self.metadata = self._header.metadata
        self.manifest = index.read_manifest(prefix.reader, self._header)
        _check(self.manifest, self._header.description.manifest_entry)
        self._lock = threading.Lock()
        self._readers: dict[int, Reader | None] = {}
        self._headers: dict[int, Header | CorruptError] = {}
        if self.manifest.files:
            self._store = store()
            self._open_data_files(self.manifest.files)

    def extents(self, stored: int) -> list[Extent]:
        tensor = self.manifest.tensors[stored]
        ends = [*(piece.start for piece in tensor.pieces[1:]), tensor.nbytes]
        found = []
        for piece, end in zip(tensor.pieces, ends, strict=True):
            if self.manifest.files is None:
                name, reader, held = "", self.reader, self._header
            else:
                name = self.manifest.files[piece.file].name
                reader, held = self._data_file(piece)
            extent = index.extent_of(reader, held, piece.entry)
            if extent.size != end - piece.start or not _reads_alike(tensor, piece.entry, held.entries[piece.entry]):
                raise malformed(f"{tensor_at(extent.path)} and its entry differ")
            extent.start, extent.file = piece.start, name
            found.append(extent.check_present())
        return found

    def close(self) -> None:
        super().close()
        for reader in filter(None, self._readers.values()):
            reader.close()

    def _open_data_files(self, files: list[DataFile]) -> None:
        def hold(number: int) -> None:
            try:
                self._readers[number] = opened.enter_context(closing(self._store.open(files[number].name)))
            except FileNotFoundError:
                self._refuse_if_replaced()
                self._readers[number] = None

        count = min(len(files), MOST_HELD_OPEN)
        threads = min(count, reads.DISTANT_THREADS) if self._store.distant else 1
        with ExitStack() as opened:
            workers.run(range(count), hold, lambda _: None, threads=threads, ahead=count)
            opened.pop_all()

    def _data_file(self, piece: Piece) -> tuple[Reader, Header]:
        assert self.manifest.files
        number, file = piece.file, self.manifest.files[piece.file]
        with self._lock:
            if number not in self._headers:
                try:
                    self._headers[number] = self._check_data_file(number, file)
                except ReplacedError:
                    raise
                except CorruptError as error:
                    self._headers[number] = error
        found, reader = self._headers[number], self._readers.get(number)
        if isinstance(found, CorruptError) or reader is None:
            raise CorruptError(
                f"{tensor_at(paths.entry_path(piece.entry))} is lost with data file {quote(file.name)}: {found}"
            )
        return reader, found

    def _check_data_file(self, number: int, file: DataFile) -> Header:
        if number not in self._readers:
            self._readers[number] = Reopening(lambda: self._open_late(file.name))
        reader = self._readers[number]
        if reader is None:
            raise _missing()
        found = index.read_header(Prefix(reader))
        if found.checksum != file.checksum:
            raise CorruptError("it belongs to another checkpoint. Copy the whole folder again.")
        if found.size + found.data_size != file.size or (reader.size or 0) > file.size:
            raise CorruptError("its length is not the one recorded. Copy the whole folder again.")
        return found

    def _open_late(self, name: str) -> Reader:
        try:
            return self._store.open(name)
        except FileNotFoundError:
            self._refuse_if_replaced()
            raise _missing() from None

    def _refuse_if_replaced(self) -> None:
        try:
            replaced = index.header_of(self._store, MANIFEST).checksum != self._header.checksum
        except (FileNotFoundError, CorruptError):
            return
        if replaced:
            raise ReplacedError("a newer save replaced this checkpoint while it was being read. Open it again.")


def is_ours(store: Store) -> bool:
    return any(name == MANIFEST or folder.token_of(store, name) for name in store.names())


def open_folder(name: str, store: Store) -> NativeSource:
    with ExitStack() as opened:
        try:
            reader = opened.enter_context(closing(store.open(MANIFEST)))
        except FileNotFoundError:
            raise _no_manifest(name, store) from None
        try:
            source = NativeSource(name, Prefix(reader), lambda: store)
        except CorruptError as error:
            raise type(error)(f"in {MANIFEST}, {error}") from None
        opened.pop_all()
        return source


def _no_manifest(name: str, store: Store) -> Exception:
    names = store.names()
    if MANIFEST in names:
        return ReplacedError(f"its {MANIFEST} cannot be opened; it may be a link to a file that is gone.")
    if any(store.draft_token(MANIFEST, file) for file in names):
        return FileNotFoundError(
            errno.ENOENT, "No checkpoint yet: the first save to this folder has not finished", name
        )
    if any(map(folder.data_token, names)):
        return CorruptError(f"this folder has data files, but its {MANIFEST} is missing. Copy the whole folder again.")
    if any(folder.step_of(file) is not None for file in names):
        return FormatError("this is a series of checkpoints. Use tensorkeep.Series, or give the path of one step.")
    kind = "a plain folder" if names else "an empty folder"
    return FormatError(f"this is {kind}, not a checkpoint: it has no {MANIFEST}. Give the path of a checkpoint.")


def _missing() -> CorruptError:
    return CorruptError("it is missing. Copy the whole folder again.")


def _reads_alike(tensor: Stored, name: str, entry: container.Entry) -> bool:
    """Whether a stock reader, which sees the entry alone, gets the same tensor as we do."""
    expected = container.entry_type(dtypes.lookup(tensor.dtype), tensor.shape)
    return name.startswith(paths.RESERVED) or expected == (entry.dtype, entry.shape)


def _check(manifest: Manifest, own_entry: str | None) -> None:
    try:
        check(manifest)
    except CircularError:
        raise malformed("a value is among its own arguments") from None
    index.check_names(manifest.files or [])
    pieces = [(piece.file, piece.entry) for tensor in manifest.tensors for piece in tensor.pieces]
    count = 1 if manifest.files is None else len(manifest.files)
    # Two tensors in one entry would let a small file claim any amount of memory.
    if len({*pieces} - {(0, own_entry)}) < len(pieces) or any(file >= count for file, _ in pieces):
        raise malformed("its pieces share an entry, or lie in no file")
