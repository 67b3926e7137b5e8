"""One writer for a prefix. Nobody can tell a killed writer from a live one, so the newest wins and the older fails.

A claim is an object with a random token in it. Within one process the truth is known, and the first writer stays.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Hashable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np

from tensorkeep.errors import TensorkeepError

if TYPE_CHECKING:
    from tensorkeep.stores.objects import ObjectStore

_NAME = ".tensorkeep-writer"
_TOKEN_BYTES = 16
_lock = threading.Lock()
_live: "weakref.WeakValueDictionary[Hashable, Held]" = weakref.WeakValueDictionary()
# Given up at exit, and not when dropped: the collector may run within a request, where no other can be made.
_unreleased: "dict[Hashable, ObjectClaim]" = {}


class ObjectClaim:
    def __init__(self, store: "ObjectStore") -> None:
        self.place = (store.client.endpoint, store.folder)
        self.token = os.urandom(_TOKEN_BYTES // 2).hex().encode()
        self.is_closed = False
        self._store = store

    def is_held(self) -> bool:
        return not self.is_closed and self._holder() == self.token

    def is_taken(self) -> bool:
        return not self.is_closed and self._holder() not in (self.token, None)

    def close(self) -> None:
        with suppress(OSError, TensorkeepError):  # one that stays keeps no newcomer out
            if self.is_held():
                self._store.remove(_NAME)
        self.is_closed = True
        if _unreleased.get(self.place) is self:
            del _unreleased[self.place]

    def _holder(self) -> bytes | None:
        """Bad news is asked for twice, as it may have been garbled."""
        found = self._read()
        return found if found in (self.token, None) else self._read()

    def _read(self) -> bytes | None:
        token = np.zeros(_TOKEN_BYTES, np.uint8)
        with suppress(FileNotFoundError), closing(self._store.open(_NAME)) as reader:
            return token[: reader.read(0, token)].tobytes()
        return None


class Held:
    """What the writer keeps. Once it is dropped, another in this process may claim the folder."""

    def __init__(self, claim: ObjectClaim) -> None:
        self.claim = claim
        self.is_held, self.close = claim.is_held, claim.close


def take(store: "ObjectStore", before: ObjectClaim | None) -> Held | None:
    """`before` is this writer's own last claim."""
    if before and before.is_taken():  # to take it back would let two runs take turns
        return None
    held = Held(claim := ObjectClaim(store))
    with _lock:
        other = _live.get(claim.place)
        if other and other.claim is not before and not other.claim.is_closed:
            return None
        _live[claim.place] = held
    try:
        store.put(_NAME, claim.token)
    except BaseException:
        claim.is_closed = True
        raise
    _unreleased[claim.place] = claim
    return held


@atexit.register
def _release_all() -> None:
    for claim in list(_unreleased.values()):
        claim.close()
