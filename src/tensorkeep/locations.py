"""From what a caller passes as `dest` or `source` to a store and a format."""

import errno
import io
import os
import stat
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO as FileObject
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, TypeVar, get_args

from tensorkeep import foreign
from tensorkeep.errors import CorruptError, FormatError, naming
from tensorkeep.format import strangers
from tensorkeep.native import commit, reader
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores import stream, urls
from tensorkeep.stores.base import IO, Reader, Store
from tensorkeep.stores.local import LocalStore
from tensorkeep.transfer import reads, resend
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import ReplacedError, Source

if TYPE_CHECKING:
    from tensorkeep.stores.remote import Remote

Location: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes] | FileObject[bytes] | io.IOBase

StorageOptions: TypeAlias = Mapping[str, Any] | None
FileWriter: TypeAlias = Callable[[resend.Writable, Meter], None]
T = TypeVar("T")
_ATTEMPTS = 5
_FORMATS = ("tensorkeep", *foreign.FORMATS)
_REREADS = 100  # of a folder that newer saves keep replacing


class Place:
    """A path, a URL or a binary file object. Its `name` is for messages, and holds no secret."""

    def __init__(self, location: Any, method: str, mode: IO = "auto", options: StorageOptions = None) -> None:
        """`method` is what a file object must have: "read" or "write"."""
        if mode not in get_args(IO):
            raise ValueError(f"io must be 'auto', 'direct' or 'buffered', not {mode!r}")
        self._mode = mode
        self._file = None
        self._remote: Remote | None = None
        if isinstance(location, (str, bytes, os.PathLike)):
            self.name = os.fsdecode(location)
            if url := urls.parse(self.name):
                from tensorkeep.stores import remote

                self.name = url.name(url.key)
                with naming(self.name):
                    self._remote = remote.Remote(url, options, to_write=method == "write")
        elif isinstance(location, io.TextIOBase):
            raise TypeError("a checkpoint is binary: open the file with 'rb' or 'wb'")
        elif hasattr(location, method) or (method == "read" and hasattr(location, "readinto")):
            self._file = location
            name = getattr(location, "name", None)
            self.name = name if isinstance(name, str) and name else f"<{type(location).__name__}>"
        else:
            is_swapped = method == "write" or isinstance(location, Mapping)
            hint = " The state comes first, then the path." if is_swapped else ""
            raise TypeError(f"expected a path or a binary file object, not {type(location).__name__}.{hint}")

    def open(self, format: str | None, *, hold: bool) -> Source:
        """With `hold`, a pipe keeps what it has passed, for a caller that reads more than once."""
        if format not in (None, *_FORMATS):
            raise ValueError(f"format must be one of {', '.join(map(repr, _FORMATS))}, not {format!r}")
        for _ in range(reads.REFETCHES if self._remote else 0):  # an index may have been garbled on its way
            with suppress(CorruptError):
                return self._open(format, hold)
        for _ in range(_REREADS):
            try:
                return self._open(format, hold)
            except ReplacedError:
                continue
        return self._open(format, hold)

    def read(self, format: str | None, use: Callable[[Source], T], *, hold: bool = False) -> T:
        """Open, use and close. Start again if a newer save takes the checkpoint away in the middle."""
        attempts = 0
        with naming(self.name):
            while True:
                try:
                    with closing(self.open(format, hold=hold)) as opened:
                        result = use(opened)
                        opened.finish()
                        return result
                except ReplacedError:
                    attempts += 1
                    if attempts >= _ATTEMPTS:
                        raise

    def identity(self) -> Hashable:
        """Equal for two spellings of one place."""
        if self._remote:
            return self._remote.identity
        return os.path.realpath(self.name) if self._file is None else id(self._file)

    def resolved(self) -> Path | str:
        """A spelling of a folder that a change of directory does not affect. A URL stays a string."""
        return self.name if self._remote else Path(os.path.realpath(self.name))

    def folder(self, *, durable: bool = True) -> Store:
        if self._remote:
            return self._remote.folder()
        return LocalStore(os.path.realpath(self.name), self._mode, durable=durable)

    def file(self, *, durable: bool = True) -> tuple[Store, str]:
        """The folder that it lies in, and its name there."""
        if self._remote:
            return self._remote.file()
        folder, name = os.path.split(os.path.realpath(self.name))
        return LocalStore(folder, self._mode, durable=durable), name

    def is_ordered(self) -> bool:
        """Whether a file that is written here takes its bytes only in order."""
        return bool(self._remote) or self.kind(to_write=True) == "stream"

    def file_writer(self, *, durable: bool = True) -> FileWriter:
        """What writes one file here: atomically, unless this is a stream."""
        if self._remote:
            return partial(_write_object, *self.file())
        if self.kind(to_write=True) == "stream":
            return partial(self._write_stream, durable)
        return partial(commit.write_file, *self.file(durable=durable))

    def _write_stream(self, durable: bool, written: resend.Writable, meter: Meter) -> None:
        with nullcontext(self._file) if self._file is not None else io.FileIO(self.name, "w") as file:
            writer = stream.StreamWriter(file)
            written.write(writer, meter)
            writer.finish(durable=durable)

    def kind(self, *, to_write: bool) -> Literal["stream", "file", "folder", "missing"]:
        if self._file is not None:
            return "stream"
        if self._remote:
            found_there = self._remote.kind(to_write=to_write)
            if found_there == "missing" and not to_write:
                raise FileNotFoundError(errno.ENOENT, "No such object", self.name)
            return found_there
        try:
            found = os.stat(self.name)
        except FileNotFoundError:
            parent, last = os.path.split(self.name.rstrip(os.sep))
            if not to_write or not last or not os.path.isdir(parent or os.curdir):
                raise
            return "folder" if self.name.endswith(os.sep) else "missing"
        if stat.S_ISDIR(found.st_mode):
            return "folder"
        # A descriptor's link, such as /dev/fd/3, may lead to a file that has no name to replace.
        nameless = to_write and not found.st_nlink and not os.path.exists(os.path.realpath(self.name))
        return "file" if stat.S_ISREG(found.st_mode) and not nameless else "stream"

    def _open(self, format: str | None, hold: bool) -> Source:
        file = self._open_file(hold)
        if file is None:
            return self._open_folder(format)
        with ExitStack() as opened:
            opened.enter_context(closing(file))
            source = self._identify(Prefix(file), format)
            opened.pop_all()
            return source

    def _open_file(self, hold: bool) -> Reader | None:
        """None for a folder."""
        if self._file is not None:
            return stream.stream_reader(self._file, hold=hold)
        if self._remote:
            return self._remote.open(hold=hold)
        kind = self.kind(to_write=False)
        if kind == "stream":
            return stream.pipe_reader(self.name, hold=hold)
        return None if kind == "folder" else LocalStore("", self._mode).open(self.name)

    def _open_folder(self, format: str | None) -> Source:
        store = self.folder()
        if self._remote and self._remote.is_web:  # with no listing, only ours can be found
            return reader.open_folder(self.name, store)
        if format == "tensorkeep" or (format is None and _is_ours_alone(store)):
            return reader.open_folder(self.name, store)
        if source := foreign.open_folder(self.name, store, format, _open_shard):
            return source
        if format:
            raise _not_of_format("folder", format)
        return reader.open_folder(self.name, store)  # which says what is wrong with it

    def _identify(self, prefix: Prefix, format: str | None) -> Source:
        if format in (None, "tensorkeep") and prefix.is_ours():
            return reader.NativeSource(self.name, prefix, self._folder_around)
        offer = foreign.Offer(self.name, prefix, self._beside)
        source = foreign.open_file(offer, None if format == "tensorkeep" else format, _open_shard)
        if source is None and format not in (None, "tensorkeep"):
            raise _not_of_format("file", format)
        if source is None:
            raise strangers.explain(bytes(prefix.first(strangers.LOOK_BYTES)))
        if format == "tensorkeep":
            source.close()
            raise FormatError(f"this is a plain {source.format} file, and not ours. Leave format= out to read it.")
        return source

    def _beside(self) -> tuple[Store, str] | None:
        """By the name as given: in a download cache, the file that it links to lies elsewhere."""
        if self._remote:
            return self.file()
        if self.kind(to_write=False) != "file":
            return None
        folder, name = os.path.split(self.name)
        return LocalStore(os.path.realpath(folder), self._mode), name

    def _folder_around(self) -> Store:
        if self._remote:
            return self.file()[0]
        if self.kind(to_write=False) != "file":
            _no_folder()
        # In a download cache, every file of the folder is a link of its own to somewhere else.
        manifest = self.name if os.path.basename(self.name) == MANIFEST else os.path.realpath(self.name)
        return LocalStore(os.path.realpath(os.path.dirname(manifest)), self._mode)


def _is_ours_alone(store: Store) -> bool:
    """A stock DCP save into a folder of ours leaves our manifest, which must not pass for what it saved."""
    names = store.names()
    if MANIFEST in names and any(name.endswith(".distcp") for name in names):
        from tensorkeep.foreign import dcp

        if dcp.has_index(store, set(names)):
            raise FormatError(
                "this folder holds a stock DCP checkpoint beside a tensorkeep one. "
                f"Remove {MANIFEST} to load the former, or .metadata to load the latter."
            )
    return reader.is_ours(store, names)


def _write_object(store: Store, name: str, file: resend.Writable, meter: Meter) -> None:
    """An object appears whole or not at all, and so needs no draft, nor the right to list or delete."""
    resend.put(store, name, file, name, meter)


def _open_shard(offer: foreign.Offer) -> Source:
    return reader.NativeSource(offer.name, offer.prefix, _no_folder)


def _no_folder() -> NoReturn:
    raise FormatError("this is only the manifest of a checkpoint folder. Give the path of the folder.")


def _not_of_format(kind: str, format: str | None) -> FormatError:
    return FormatError(f"this is not a {format} {kind}. Leave format= out to have it told by its content.")
