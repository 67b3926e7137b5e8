"""Save and load the whole state of a training run: exactly, at any size, safely, and checked.

Only the names in `__all__` are public. Each is imported when it is first used.
"""

import threading  # noqa: F401  # if an exit handler were the first to import it, exit would await no thread
from importlib import import_module
from typing import TYPE_CHECKING

from tensorkeep._version import __version__
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    LimitError,
    MismatchError,
    TensorkeepError,
    TensorkeepWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensorkeep.api import load, open, restore, save, save_async, verify
    from tensorkeep.arrays.lazy import Lazy
    from tensorkeep.checkpoint import Checkpoint
    from tensorkeep.per_rank import PerRank
    from tensorkeep.rng import RNG
    from tensorkeep.series import Series
    from tensorkeep.tree.opaque import Opaque
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return found

    def __dir__():
        return __all__


_HOMES = {
    **dict.fromkeys(["load", "open", "restore", "save", "save_async", "verify"], "api"),
    "Checkpoint": "checkpoint",
    "Lazy": "arrays.lazy",
    "Opaque": "tree.opaque",
    "PerRank": "per_rank",
    "RNG": "rng",
    "Series": "series",
}
__all__ = [
    "RNG",
    "Checkpoint",
    "CorruptError",
    "FormatError",
    "Lazy",
    "LimitError",
    "MismatchError",
    "Opaque",
    "PerRank",
    "Series",
    "TensorkeepError",
    "TensorkeepWarning",
    "UnsupportedError",
    "__version__",
    "load",
    "open",
    "restore",
    "save",
    "save_async",
    "verify",
]
