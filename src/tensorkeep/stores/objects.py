"""A prefix in a bucket, as a folder. An object appears whole and durable, and a folder exists while it holds one."""

import errno
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any, Literal

from tensorkeep.stores import object_claim, object_draft, urls
from tensorkeep.stores.base import Claim, Draft, Reader, Store, Writer
from tensorkeep.stores.client import Client
from tensorkeep.stores.object_reader import ObjectReader, version_of
from tensorkeep.stores.object_writer import ObjectWriter


class ObjectStore:
    ordered = True
    distant = True

    def __init__(self, client: Client, prefix: str, parent: "ObjectStore | None" = None) -> None:
        self.client = client
        self.folder = client.url.name(prefix)
        self._prefix, self._parent = prefix, parent
        self._claim: object_claim.ObjectClaim | None = None
        self._now: datetime | None = None  # a time that the server's clock has passed; ours may differ by any amount

    def key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def kind(self) -> Literal["file", "folder", "missing"]:
        """What the prefix itself names."""
        try:
            own = self._head(self._prefix)
        except PermissionError:  # rights may cover only what lies within. And a listing's refusal says why.
            if self.holds_any():
                return "folder"
            raise
        if not (own and own["size"]) and self.holds_any():  # some tools mark a folder with an empty object
            return "folder"
        return "file" if own else "missing"

    def holds_any(self) -> bool:
        def first() -> Any:
            return next(self.client.quick.list(self._prefix, chunk_size=1), None)

        return bool(self.client.call(self._prefix, first))

    def names(self) -> list[str]:
        def listed() -> list[str]:
            found = self.client.quick.list_with_delimiter(self._prefix)
            self._now = max((meta["last_modified"] for meta in found["objects"]), default=None)
            return [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]

        return self._listing(listed)

    def names_within(self, children: Sequence[str]) -> dict[str, list[str]]:
        def listed() -> list[str]:
            return [meta["path"] for page in self.client.quick.list(self._prefix, chunk_size=1000) for meta in page]

        found: dict[str, set[str]] = {child: set() for child in children}
        for path in self._listing(listed) if children else ():
            child, *rest = path.split("/")
            if rest and child in found:
                found[child].add(rest[0])
        return {child: sorted(names) for child, names in found.items()}

    def open(self, name: str) -> Reader:
        if not urls.is_key(key := self.key(name)):
            raise FileNotFoundError(errno.ENOENT, "No object can have this name", self.client.url.name(key))
        return ObjectReader(self.client, key, self.client.quick, key)

    def child(self, name: str) -> "ObjectStore":
        return ObjectStore(self.client, self.key(name), self)

    @contextmanager
    def create(self, name: str, size: int, *, like: str, exact: bool = True) -> Iterator[Writer]:
        """Its permissions are the bucket's. It replaces any object of its name, in one step."""
        with closing(ObjectWriter(self.client, self.key(name), size)) as writer:
            yield writer
            writer.finish()

    def draft(self, name: str) -> Draft:
        return object_draft.ObjectDraft(self, name)

    def draft_token(self, name: str, file: str) -> str | None:
        return object_draft.token_of(name, file)

    def reap(self, name: str, token: str) -> bool:
        return object_draft.reap(self, name, token, self._now)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.client.call(self.key(name), lambda: self.client.quick.delete(self.key(name)))

    def sync(self) -> None:
        """What a server has acknowledged is durable."""

    def ensure(self, *, parents: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    def remove_child(self, name: str) -> None:
        """It went with its last object."""

    def detach(self, name: str) -> bool:
        return False

    def stamp(self, name: str) -> Hashable:
        if found := self.head(name):
            return version_of(found)
        raise FileNotFoundError(errno.ENOENT, "No such object", self.client.url.name(self.key(name)))

    def link(self, name: str, other: Store, other_name: str) -> bool:
        """A copy on the server. S3 makes none of an object over 5 GiB."""
        if not isinstance(other, ObjectStore) or other.client is not self.client:
            return False
        try:
            self.client.call(self.key(name), lambda: self.client.patient.copy(other.key(other_name), self.key(name)))
            # A copy that fails late is still answered with 200, and one on Azure may be left pending.
            copy, original = self.head(name), other.head(other_name)
        except OSError:
            return False
        return bool(copy and original and copy["size"] == original["size"])

    def claim(self) -> Claim | None:
        if held := object_claim.take(self, self._claim):
            self._claim = held.claim
        return held

    def is_taken(self) -> bool:
        """Whether another writer has taken over this folder, or one around it, from us."""
        return bool((self._claim and self._claim.is_taken()) or (self._parent and self._parent.is_taken()))

    def head(self, name: str) -> Any:
        """What the server knows of an object, or None."""
        return self._head(self.key(name))

    def put(self, name: str, data: bytes) -> None:
        self.client.call(self.key(name), lambda: self.client.quick.put(self.key(name), data))

    def _head(self, key: str) -> Any:
        with suppress(FileNotFoundError):
            return self.client.call(key, lambda: self.client.quick.head(key))
        return None

    def _listing(self, listed: Callable[[], list[str]]) -> list[str]:
        """Paths from here. A listing has no checksum, so without TLS a name counts only if it is listed twice."""

        def ask() -> set[str]:
            return set(self.client.call(self._prefix, listed))

        keys = ask()
        if self.client.is_plain and (second := ask()) != keys:
            keys = {key for key, count in Counter([*keys, *second, *ask()]).items() if count > 1}
        start = self.key("")  # which leaves out the empty object that a console makes for a folder
        return sorted(key.removeprefix(start) for key in keys if key.startswith(start))
