"""What a URL names: a file or a folder, in a bucket or on a web server."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote

from tensorkeep.stores import web
from tensorkeep.stores.base import Reader, Store
from tensorkeep.stores.client import Client
from tensorkeep.stores.failures import NoRangesError
from tensorkeep.stores.objects import ObjectStore
from tensorkeep.stores.urls import WEB, Url


class Remote:
    def __init__(self, url: Url, options: Mapping[str, Any] | None, *, to_write: bool) -> None:
        """It makes no request."""
        self.is_web = url.scheme in WEB
        if self.is_web and to_write:
            raise web.read_only()
        self._url, self._client = url, Client(url, options)
        self.identity = (self._client.endpoint, url.name(url.key))

    def folder(self) -> Store:
        return self._store(self._url.key)

    def file(self) -> tuple[Store, str]:
        parent, _, name = self._url.key.rpartition("/")
        return self._store(parent), unquote(name) if self.is_web else name

    def kind(self, *, to_write: bool) -> Literal["file", "folder", "missing"]:
        """Nothing on the web can be listed, so nothing there counts as a folder."""
        if self.is_web:
            return "file"
        try:
            return "folder" if self._url.slash else ObjectStore(self._client, self._url.key).kind()
        except PermissionError:
            if to_write:  # which takes no right to read or list
                return "missing"
            raise

    def open(self, *, hold: bool) -> Reader | None:
        """None for a folder. A file is asked for first, since that takes no further request."""
        if self.is_web:
            return self._open_on_the_web(hold)
        if self._url.slash:
            return None
        store, name = self.file()
        try:
            reader = store.open(name)
        except (FileNotFoundError, PermissionError):
            if self._is_folder():
                return None
            raise
        return None if not reader.size and self._is_folder() else reader  # some tools mark a folder so

    def _is_folder(self) -> bool:
        with suppress(PermissionError):
            return ObjectStore(self._client, self._url.key).holds_any()
        return False

    def _open_on_the_web(self, hold: bool) -> Reader | None:
        try:
            return None if self._url.slash else web.open_file(self._client, self._url.key)
        except FileNotFoundError:
            return None
        except NoRangesError:
            return web.download(self._client, self._url.key, hold=hold)

    def _store(self, key: str) -> Store:
        return web.WebStore(self._client, key) if self.is_web else ObjectStore(self._client, key)
