"""A folder on a web server, whose files can be read by name. Nothing lists it, and nothing is written to it."""

import errno
from typing import Any, NoReturn
from urllib.parse import quote

from tensorkeep.errors import UnsupportedError
from tensorkeep.stores import stream
from tensorkeep.stores.base import Reader
from tensorkeep.stores.client import Client
from tensorkeep.stores.failures import NoRangesError
from tensorkeep.stores.object_reader import Download, ObjectReader


class WebStore:
    ordered = True
    distant = True

    def __init__(self, client: Client, path: str) -> None:
        self._client, self._path = client, path
        self.folder = client.url.name(path)

    def open(self, name: str) -> Reader:
        try:
            return open_file(self._client, self._key(name))
        except NoRangesError:  # a folder's files are read in any order
            return download(self._client, self._key(name), hold=True)

    def child(self, name: str) -> "WebStore":
        return WebStore(self._client, self._key(name))

    def names(self, *details: Any) -> NoReturn:
        raise FileNotFoundError(errno.ENOENT, "No such file, and a web server lists no folder", self.folder)

    def draft_token(self, name: str, file: str) -> None:
        return None

    def _refuse(self, *details: Any, **options: Any) -> NoReturn:
        raise read_only()

    names_within = names
    create = draft = reap = remove = sync = ensure = remove_child = detach = stamp = link = claim = _refuse

    def _key(self, name: str) -> str:
        return f"{self._path}/{quote(name, safe='')}".removeprefix("/")


def open_file(client: Client, key: str) -> Reader:
    return ObjectReader(client, key, client.web_file(key), "")


def download(client: Client, key: str, *, hold: bool) -> Reader:
    return stream.stream_reader(Download(client, key), hold=hold)


def read_only() -> UnsupportedError:
    return UnsupportedError(
        "a web server's files can only be read, one checkpoint at a time. "
        "To save, or for a Series, use an s3://, gs:// or az:// URL, or a path."
    )
