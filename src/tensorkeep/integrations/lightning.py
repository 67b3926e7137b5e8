"""A `CheckpointIO` for `lightning` and `pytorch_lightning` alike. Tested with 2.6.6 of both.

Saves and removals take effect in the order of their calls, so an old checkpoint goes only once the new one is whole.
"""

import importlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

# Each package has a base class of its own, and its Trainer accepts no other.
_BASES = tuple(
    importlib.import_module(f"{package}.plugins").CheckpointIO
    for package in ("lightning.fabric", "lightning_fabric")
    if find_spec(package.partition(".")[0]) and find_spec(package)
)
if not _BASES:
    raise ModuleNotFoundError("this needs lightning, which is not installed: pip install lightning", name="lightning")

from fsspec.core import url_to_fs  # type: ignore[import-untyped]  # noqa: E402
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]  # noqa: E402

from tensorkeep.integrations.torch import (  # noqa: E402
    loading,
    patch,
    saving,
)
from tensorkeep.integrations.torch.settings import Settings  # noqa: E402

__all__ = ["TensorkeepIO", "load_from_checkpoint"]


class TensorkeepIO(*_BASES):  # type: ignore[misc]
    """Pass it as `Trainer(plugins=[TensorkeepIO()])`. It writes tensorkeep files, and reads those and stock ones.

    Args:
        asynchronous: A save to a local path returns once it has a snapshot. One is in flight at a time, and
            its error is raised by the next save, load or `wait`, or when the run ends.
        allow: Classes, functions or dotted names that a load may build.
        options: Those of `tensorkeep.save`, and `verify` and `trust` of `tensorkeep.load`.
    """

    def __init__(self, *, asynchronous: bool = False, allow: Iterable[Any] = (), **options: Any) -> None:
        self._asynchronous = asynchronous
        self._settings = Settings.checked(allow, options)
        self._pending: Future[Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """`storage_options` go to fsspec, which reaches whatever is not local."""
        self.wait()
        files, name = url_to_fs(str(path), **(storage_options or {}))
        files.makedirs(os.path.dirname(name), exist_ok=True)
        if not isinstance(files, LocalFileSystem):
            with files.transaction, files.open(name, "wb") as file:
                saving.write(checkpoint, file, self._settings)
            return
        # `save_last="link"` leaves a link to the best checkpoint, which a save must replace and not follow.
        draft = os.path.join(os.path.dirname(name), f".{os.path.basename(name)}.new") if os.path.islink(name) else name
        self._pending = saving.write(checkpoint, draft, self._settings, wait=not self._asynchronous)
        if draft != name:
            self._afterwards(lambda: saving.rename(draft, name, self._settings))

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        self.wait()
        files, name = url_to_fs(str(path))
        trusted = loading.is_trusted(weights_only, None, self._settings)
        if isinstance(files, LocalFileSystem):
            return loading.read(name, map_location, self._settings, trusted)
        with files.open(name, "rb") as file:
            return loading.read(file, map_location, self._settings, trusted)

    def remove_checkpoint(self, path: Any) -> None:
        """Behind a save in flight it returns at once, and removes nothing if that save fails."""
        files, name = url_to_fs(str(path))
        self._afterwards(lambda: files.rm(name, recursive=True) if files.exists(name) else None)

    def wait(self) -> None:
        """Return once every save and removal so far has finished, or raise the error of one."""
        if pending := self._pending:
            pending.exception()  # an interrupt here leaves it to be waited for again
            self._pending = None
            pending.result()

    def teardown(self) -> None:
        self.wait()

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn their ranks pickle the Trainer."""
        self.wait()
        return dict(self.__dict__)

    def _afterwards(self, action: Callable[[], None]) -> None:
        before = self._pending
        if before is None:
            action()
            return

        def follow() -> None:
            before.result()
            action()

        thread = ThreadPoolExecutor(1, "tensorkeep-after")
        self._pending = thread.submit(follow)
        thread.shutdown(wait=False)


def load_from_checkpoint(cls: Any, path: Any, *args: Any, allow: Iterable[Any] = (), **kwargs: Any) -> Any:
    """`cls.load_from_checkpoint(path, ...)`, which asks no plug-in, and so has to run under the patch."""
    with patch(allow=allow):
        return cls.load_from_checkpoint(path, *args, **kwargs)
