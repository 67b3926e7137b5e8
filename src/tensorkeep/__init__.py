"""Save and load the whole state of a training run: exactly, at any size, safely, and checked.

Only the names below are public.
"""

from tensorkeep._version import __version__
from tensorkeep.api import load, open, restore, save, save_async, verify
from tensorkeep.arrays.lazy import Lazy
from tensorkeep.checkpoint import Checkpoint
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    LimitError,
    MismatchError,
    TensorkeepError,
    TensorkeepWarning,
    UnsupportedError,
)
from tensorkeep.per_rank import PerRank
from tensorkeep.rng import RNG
from tensorkeep.series import Series
from tensorkeep.tree.opaque import Opaque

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
