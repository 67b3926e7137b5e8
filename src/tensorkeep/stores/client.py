"""The way to one bucket or web server. Every request goes through `call`, and so ends in bounded time."""

import os
import random
import re
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from tensorkeep.errors import UnsupportedError, missing_extra, printable, quote
from tensorkeep.stores import failures
from tensorkeep.stores.base import ResendError
from tensorkeep.stores.urls import WEB, Url

T = TypeVar("T")
_CLOUDS = {"s3": ("S3Store", "AWS_"), "gs": ("GCSStore", "GOOGLE_"), "az": ("AzureStore", "AZURE_")}
_ENDPOINT = re.compile(r"((aws|google|azure_storage|azure)_)?(endpoint(_url(_s3)?)?|base_url)", re.IGNORECASE)
# A download may take long as long as bytes arrive. Nothing arrives during an upload or a copy, so those get a limit
# for the whole request, short enough for a stalled one to be tried again.
_QUICK = {"read_timeout": "30s", "timeout": "24h"}
_PATIENT = {"timeout": "120s"}
_RETRIES = {"max_retries": 12, "retry_timeout": timedelta(minutes=3)}
_BACKOFF = {"init_backoff": timedelta(milliseconds=250), "max_backoff": timedelta(seconds=15), "base": 2}
_OWN_RETRIES = 4
_first_user: int | None = None  # the process in which obstore's threads run


class Client:
    def __init__(self, url: Url, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
        self.url = url
        self._config = {key: value for key, value in (options or {}).items() if value is not None}
        self._settings = dict(self._config.pop("client_options", {}))
        self._retries = {**_RETRIES, **self._config.pop("retry_config", {})}
        self._retries["backoff"] = {**_BACKOFF, **self._retries.get("backoff", {})}
        self.endpoint = url.name("") if url.scheme in WEB else self._endpoint()
        self.is_plain = self.endpoint.lower().startswith("http://")  # no TLS checks what it says
        if url.scheme not in WEB:
            self.quick, self.patient = self._make(url.host, _QUICK), self._make(url.host, _PATIENT)

    def web_file(self, key: str) -> Any:
        """An obstore store for one URL, which goes out as it was written, so that its signature holds."""
        return self._make(self.url.spelled(key), _QUICK)

    def call(self, key: str, request: Callable[[], T], *, again: bool = True) -> T:
        """With `again`, the request may be made more than once. Without, a fault that may pass is a `ResendError`."""
        _refuse_after_fork()
        deadline = time.monotonic() + self._retries["retry_timeout"].total_seconds()
        pause = self._retries["backoff"]["init_backoff"].total_seconds()
        left = min(_OWN_RETRIES, self._retries["max_retries"])
        while True:
            try:
                return request()
            except BaseException as error:
                if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                    raise
                if isinstance(error, MemoryError):
                    raise
                failure = failures.translate(error, self.url.name(key))
                passing = failures.may_pass(error, failure)
            if passing and not again:
                raise ResendError(failure.errno, failure.strerror, failure.filename)
            if not (passing and left and time.monotonic() < deadline):
                raise failure  # out here, so that obstore's error is not its context
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))  # the run's own generator must not move
            pause, left = 2 * pause, left - 1

    def _endpoint(self) -> str:
        """Empty for the cloud's own."""
        prefix = _CLOUDS[self.url.scheme][1]
        given = [str(value) for key, value in self._config.items() if _ENDPOINT.fullmatch(key)]
        variables = sorted(name for name in os.environ if name.startswith(prefix) and _ENDPOINT.fullmatch(name))
        found = given or [os.environ[name] for name in variables]
        if not all(re.fullmatch(r"https?://\S+", endpoint, re.IGNORECASE) for endpoint in found):
            raise ValueError(f"{printable(self.url.name(self.url.key))}: the endpoint must be an http(s):// URL")
        if given and self.url.scheme == "s3":  # or else AWS_ENDPOINT_URL_S3 would win over the caller's word
            self._config.setdefault("aws_endpoint_url_s3", given[-1])
        return found[-1] if found else ""

    def _make(self, target: str, timeouts: Mapping[str, str]) -> Any:
        name = printable(self.url.name(self.url.key))
        try:
            from obstore import store
        except ModuleNotFoundError:
            raise UnsupportedError(missing_extra("obstore", "remote")) from None
        settings = {"allow_http": self.is_plain, **timeouts, **self._settings}
        if "timeout" in self._settings and "read_timeout" not in self._settings:
            settings.pop("read_timeout", None)
        kind = getattr(store, "HTTPStore" if self.url.scheme in WEB else _CLOUDS[self.url.scheme][0])
        # One set of options may serve a conversion from the web to a bucket.
        config = {} if self.url.scheme in WEB else self._config
        try:
            return kind(target, client_options=settings, retry_config=self._retries, **config)
        except Exception as error:  # its text may hold a value
            unknown = re.match(r"Configuration key: '(\w+)'", str(error))
            fault = f"{quote(unknown[1])} is not an option" if unknown else "a setting is missing or invalid"
        raise ValueError(
            f"{name}: {fault}. storage_options= and the environment take the settings of obstore's {kind.__name__}."
        )


def _refuse_after_fork() -> None:
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise UnsupportedError(
            "this process was forked from one that had used a URL, and its requests would never end. "
            "Start it with multiprocessing's 'spawn' or 'forkserver' method, or fork before the first request."
        )
