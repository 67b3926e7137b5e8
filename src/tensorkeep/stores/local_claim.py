"""One writer for a local folder, by a lock on a file that is there only while it writes."""

import io
import os
import weakref
from contextlib import suppress

from tensorkeep.stores import system

_NAME = ".tensorkeep-writer"
_files: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()


class LocalClaim:
    def __init__(self, path: str) -> None:
        self._path = path
        self.file = io.FileIO(path, "a")
        _files.add(self.file)
        self._release = weakref.finalize(self, _release, path, self.file)

    def is_held(self) -> bool:
        return _is_at(self._path, self.file)

    def close(self) -> None:
        self._release()


def take(folder: str) -> LocalClaim | None:
    while True:
        claim = LocalClaim(os.path.join(folder, _NAME))
        try:
            system.hold(claim.file.fileno(), wait=False)
        except BaseException as error:
            claim.file.close()  # and so leave the name alone
            if isinstance(error, BlockingIOError):
                return None
            raise
        if claim.is_held():  # or else its last holder removed it just before we locked it
            return claim


def _is_at(path: str, file: io.FileIO) -> bool:
    try:
        return not file.closed and os.path.samestat(os.stat(path), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _release(path: str, file: io.FileIO) -> None:
    with suppress(OSError):
        if _is_at(path, file):
            os.unlink(path)
    file.close()


def _leave_to_parent() -> None:
    """A data loader's forked workers may outlive a killed run, and must not keep the next one out."""
    for file in list(_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
