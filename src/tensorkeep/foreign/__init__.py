"""Files that other libraries wrote, told by their content. No format's module is imported before it is asked.

A module has `open_file(offer)`, `open_folder(name, store)` or both. Each returns a source, or None if the
content is not its format's. Once the content is its format's, any fault in it is an error.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tensorkeep.errors import FormatError, TensorkeepError
from tensorkeep.format import strangers
from tensorkeep.stores.base import Store
from tensorkeep.transfer.prefix import Prefix
from tensorkeep.transfer.source import Source

# The module of each format, in the order in which they are asked. Formats with no magic come last.
_MODULES = {
    "safetensors": "safetensors",
    "torch": "torch_file",
    "pickle": "torch_file",
    "npy": "npy",
    "npz": "npz",
    "tensorizer": "tensorizer",
    "dcp": "dcp",
    "orbax": "orbax",
    "flax": "flax",
    "easydel": "easydel",
}
FORMATS = tuple(_MODULES)
_SHARDED = (None, "safetensors", "torch")  # the formats that an index or a model's folder can stand for


class Offer(NamedTuple):
    """A file of unknown format. The source that takes it closes its reader."""

    name: str  # for messages
    prefix: Prefix
    beside: Callable[[], tuple[Store, str] | None]  # its folder and its name in that; None for a stream
    format: str | None = None  # if the caller has named one


Opener: TypeAlias = Callable[[Offer], Source]


def open_file(offer: Offer, format: str | None, open_ours: Opener) -> Source | None:
    """`open_ours` reads a shard that is a tensorkeep file, which only the layer above can."""
    source = _ask("open_file", format, offer._replace(format=format))
    if source or format not in _SHARDED:
        return source
    from tensorkeep.foreign import sharded

    return sharded.open_index(offer, partial(_open_member, format, open_ours, shard=True))


def open_folder(name: str, store: Store, format: str | None, open_ours: Opener) -> Source | None:
    source = _ask("open_folder", format, name, store)
    if source or format not in _SHARDED:
        return source
    from tensorkeep.foreign import model_folder

    opener = partial(_open_member, format, open_ours)
    return model_folder.open_folder(name, store, format, partial(opener, shard=False), partial(opener, shard=True))


def is_other_folder(name: str, store: Store) -> bool:
    """Whether a format would take this folder before any model in it is looked for."""
    try:
        source = _ask("open_folder", None, name, store)
    except TensorkeepError:
        return True
    if source:
        source.close()
    return source is not None


def _open_member(format: str | None, open_ours: Opener, offer: Offer, *, shard: bool) -> Source:
    """A shard is never an index, which could name itself."""
    if format != "safetensors" and offer.prefix.is_ours():
        return open_ours(offer)
    source = _ask("open_file", format, offer) if shard else open_file(offer, format, open_ours)
    if source is None and format:
        raise FormatError(f"this is not a {format} file. Leave format= out to have it told by its content.")
    if source is None:
        raise strangers.explain(bytes(offer.prefix.first(strangers.LOOK_BYTES)))
    return source


def _ask(question: str, format: str | None, *args: Any) -> Source | None:
    for module in dict.fromkeys(_MODULES.values()) if format is None else (_MODULES[format],):
        opener = getattr(importlib.import_module(f"{__name__}.{module}"), question, None)
        source: Source | None = opener(*args) if opener else None
        if source:
            return source
    return None
