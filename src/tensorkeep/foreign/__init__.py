"""Files that other libraries wrote, told by their content. No format's module is imported before it is asked.

A module has `open_file(offer)`, `open_folder(name, store)` or both. Each returns a source, or None if the
content is not its format's. Once the content is its format's, any fault in it is an error.
"""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

from tensorkeep.stores.base import Store
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.source import Source

# The modules of each format, in the order in which they are asked. Formats with no magic come last.
_MODULES = {
    "safetensors": ("safetensors", "sharded"),
    "torch": ("torch_file",),
    "npy": ("npy",),
    "npz": ("npz",),
    "tensorizer": ("tensorizer",),
    "dcp": ("dcp",),
    "orbax": ("orbax",),
    "flax": ("flax",),
    "easydel": ("easydel",),
}
FORMATS = tuple(_MODULES)


class Offer(NamedTuple):
    """A file of unknown format. The source that takes it closes its reader."""

    name: str  # for messages
    prefix: Prefix
    beside: Callable[[], tuple[Store, str] | None]  # its folder and its name in that; None for a stream


def open_file(offer: Offer, format: str | None = None) -> Source | None:
    return _ask("open_file", format, offer)


def open_folder(name: str, store: Store, format: str | None = None) -> Source | None:
    return _ask("open_folder", format, name, store)


def _ask(question: str, format: str | None, *args: Any) -> Source | None:
    for name in FORMATS if format is None else (format,):
        for module in _MODULES[name]:
            if not find_spec(f"{__name__}.{module}"):
                continue
            opener = getattr(importlib.import_module(f"{__name__}.{module}"), question, None)
            source: Source | None = opener(*args) if opener else None
            if source:
                return source
    return None
