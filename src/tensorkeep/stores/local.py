"""A folder on a local filesystem, and the atomic, durable replacement of one file in it."""

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import xxhash

from tensorkeep.stores import local_claim, system
from tensorkeep.stores.base import IO, Claim, Reader, Store, Writer
from tensorkeep.stores.local_reader import LocalReader
from tensorkeep.stores.local_writer import LocalWriter

_DRAFT_END = ".tensorkeep-draft"
_TOKEN = re.compile("[0-9a-f]{16}")
_LONGEST_STEM = 100  # bytes, so that a draft's name fits wherever the file's own does
_DIRECT_FROM = 4 << 20  # a smaller file is one write either way, and is then worth having cached


class LocalStore:
    ordered = False
    distant = False

    def __init__(self, folder: str, mode: IO = "auto", *, durable: bool = True) -> None:
        self.folder = folder
        self.mode = mode
        self.durable = durable

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def names(self) -> list[str]:
        return os.listdir(self.folder)

    def names_within(self, children: Sequence[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {child: [] for child in children}
        for child in children:
            with suppress(FileNotFoundError, NotADirectoryError):
                found[child] = self.child(child).names()
        return found

    def open(self, name: str) -> Reader:
        path = self.path(name)
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a named pipe would wait for ever
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
        return LocalReader(io.FileIO(path), self.mode)

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self.path(name), self.mode, durable=self.durable)

    @contextmanager
    def create(self, name: str, size: int, *, like: str, exact: bool = True) -> Iterator[Writer]:
        with self.new_file(name, like) as file:
            writer = self.writer(file, size, exact)
            yield writer
            writer.finish(durable=self.durable)

    def draft(self, name: str) -> "LocalDraft":
        return LocalDraft(self, name)

    def draft_token(self, name: str, file: str) -> str | None:
        token = file.removesuffix(_DRAFT_END)[-16:]
        return token if _TOKEN.fullmatch(token) and file == _draft_name(name, token) else None

    def reap(self, name: str, token: str) -> bool:
        try:
            system.remove_unless_held(self.path(_draft_name(name, token)))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def sync(self) -> None:
        if self.durable:
            system.sync_folder(self.folder)

    @contextmanager
    def ensure(self, *, parents: bool = False) -> Iterator[None]:
        made, parent = not os.path.isdir(self.folder), os.path.dirname(self.folder)
        if parents and not os.path.isdir(parent):
            with LocalStore(parent, durable=self.durable).ensure(parents=True):
                pass
        try:
            with suppress(FileExistsError):
                os.mkdir(self.folder)
            # Even if it was there: whoever made it may have died before this step.
            if self.durable:
                system.sync_folder(parent)
            yield
        except BaseException:
            if made:
                with suppress(OSError):
                    os.rmdir(self.folder)
            raise

    def remove_child(self, name: str) -> None:
        if not os.listdir(self.path(name)):
            os.rmdir(self.path(name))

    def detach(self, name: str) -> bool:
        if is_link := os.path.islink(self.path(name)):
            os.unlink(self.path(name))
        return is_link

    def stamp(self, name: str) -> Hashable:
        found = os.stat(self.path(name))
        return found.st_ino, found.st_size, found.st_mtime_ns

    def link(self, name: str, other: Store, other_name: str) -> bool:
        try:
            os.link(os.path.realpath(os.path.join(other.folder, other_name)), self.path(name))
        except OSError:
            return False
        if self.durable:  # its count of names lies in the file, and not in the folder
            with io.FileIO(self.path(name), "r+" if sys.platform == "win32" else "r") as file:
                system.sync(file.fileno())
        return True

    def claim(self) -> Claim | None:
        return local_claim.take(self.folder)

    def new_file(self, name: str, like: str) -> io.FileIO:
        """Never more readable than `like`, not even while it is being written."""
        try:
            old = os.stat(self.path(like))
        except FileNotFoundError:
            return io.FileIO(self.path(name), "x")
        mode = stat.S_IMODE(old.st_mode)
        file = io.FileIO(self.path(name), "x", opener=partial(os.open, mode=mode & 0o700))
        try:
            if sys.platform != "win32":
                for owner in (-1, old.st_uid):  # only root may give a file away
                    with _if_permitted():
                        os.fchown(file.fileno(), owner, old.st_gid)
                with _if_permitted():
                    os.fchmod(file.fileno(), mode)
        except BaseException:
            file.close()
            raise
        return file

    def writer(self, file: io.FileIO, size: int, exact: bool) -> LocalWriter:
        direct = self.mode == "direct" or (self.mode == "auto" and self.durable and size >= _DIRECT_FROM)
        return LocalWriter(file.fileno(), size if exact else None, direct=direct)


class LocalDraft:
    """Its name is random, so that a mount without working locks can fail a save but never mix two."""

    _file: io.FileIO | None = None
    _writer: LocalWriter

    def __init__(self, store: LocalStore, name: str) -> None:
        self._store = store
        self._name = name
        self.token = ""

    def begin(self) -> None:
        try:
            while not self._claim():
                self.close()
        except OSError as error:
            error.filename = self._store.path(self._name)  # the caller has never heard of the draft
            raise

    def open(self, size: int, *, exact: bool = True) -> Writer:
        assert self._file
        self._writer = self._store.writer(self._file, size, exact)
        return self._writer

    def commit(self) -> None:
        self._writer.finish(durable=self._store.durable)
        if sys.platform == "win32":
            self._file.close()  # an open file cannot be renamed there
        os.replace(self._path, self._store.path(self._name))
        self._store.sync()

    def close(self, files: Sequence[str] = ()) -> bool:
        if files and os.path.exists(self._path):
            for name in files:
                with suppress(OSError):
                    self._store.remove(name)
        with suppress(OSError):
            if self._file:
                self._file.close()
        try:
            os.unlink(self._path)
        except OSError:
            return False
        return True

    @property
    def _path(self) -> str:
        return self._store.path(_draft_name(self._name, self.token))

    def _claim(self) -> bool:
        """False if another save took the new file for litter before we could lock it."""
        self.token = os.urandom(8).hex()
        self._file = self._store.new_file(_draft_name(self._name, self.token), like=self._name)
        system.hold(self._file.fileno())
        return os.path.exists(self._path)


def _draft_name(name: str, token: str) -> str:
    encoded = os.fsencode(name)
    stem = name if len(encoded) <= _LONGEST_STEM else xxhash.xxh3_64_hexdigest(encoded)
    return f".{stem}.{token}{_DRAFT_END}"


@contextmanager
def _if_permitted() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno not in system.REFUSALS:
            raise
