"""The tensors that a caller offers, by name. Only the sources' indexes are read."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from tensorkeep import api, arrays
from tensorkeep.arrays import cast
from tensorkeep.arrays.base import Array
from tensorkeep.arrays.lazy import Lazy
from tensorkeep.errors import naming, printable
from tensorkeep.format import paths
from tensorkeep.integrations.onnx.live import has_values
from tensorkeep.locations import StorageOptions
from tensorkeep.transfer import reads
from tensorkeep.transfer.progress import Meter
from tensorkeep.transfer.source import Source
from tensorkeep.tree import patterns
from tensorkeep.tree.patterns import Rename
from tensorkeep.tree.selection import Selection
from tensorkeep.tree.stored import Opened

_THREADS = 8


class Offer(NamedTuple):
    name: str
    origin: str  # for messages
    array: Array

    @property
    def identity(self) -> Hashable:
        """Equal for offers that are tied."""
        return id(self.array) if self.array.space is None else self.array.geometry


class Weights(ExitStack):
    def __init__(
        self,
        sources: Any,
        subtree: str | None,
        rename: Rename | None,
        buffers: Mapping[str, Any] | None,
        dtype: Any,
        storage_options: StorageOptions,
    ) -> None:
        super().__init__()
        self.is_given = sources is not None
        if not self.is_given and (subtree is not None or rename is not None):
            raise ValueError("subtree= and rename= choose among weights=, which is not given")
        if not isinstance(buffers, Mapping | None):
            raise TypeError(f"buffers= takes a dict from names to tensors, not {type(buffers).__name__}")
        self.dtype = None if dtype is None else cast.parse_target(dtype)
        self.buffer_values = dict(buffers or {})
        self.buffers: dict[str, Offer] = {}
        for name, value in self.buffer_values.items():
            if not isinstance(name, str) or (array := describe(value)) is None:
                raise TypeError(f"buffers[{name!r}] must be a dense tensor or array that has values, under a name")
            self.buffers[name] = Offer(name, "buffers=", array)
        self.saved: dict[str, list[Offer]] = defaultdict(list)
        with ExitStack() as opened:
            for source in listed(sources):
                if isinstance(source, Mapping):
                    offers = _in_memory(source, subtree, rename)
                else:
                    # Through the page cache, a piece lands in the writer's buffer and needs none of its own.
                    checkpoint = opened.enter_context(api.open(source, io="buffered", storage_options=storage_options))
                    offers = _stored(checkpoint._opened, subtree, rename)
                for offer in offers:
                    self.saved[offer.name].append(offer)
            self.push(opened.pop_all())


def check_crcs(offers: Iterable[Offer], meter: Meter) -> None:
    """A zip has one CRC for all of a storage, which must pass before a piece of it is used.

    Left to the writer's threads, each would start a transfer for that, with a full set of buffers.
    """
    stored: dict[Source, set[int]] = defaultdict(set)
    for offer in offers:
        if isinstance(space := offer.array.space, tuple) and isinstance(space[0], Source):
            stored[space[0]].add(space[1])
    for source, numbers in stored.items():
        with naming(source.name):
            extents = [part for number in numbers for extent in source.extents(number) for part in extent.parts()]
            wanted = [read for extent in extents if extent.crc for read in reads.cut(extent, 0, extent.size)]
            reads.execute(wanted, meter=meter, threads=_THREADS)


def listed(sources: Any) -> list[Any]:
    return [] if sources is None else list(sources) if isinstance(sources, list | tuple) else [sources]


def describe(value: Any) -> Array | None:
    """None for all but a dense tensor that has values."""
    if isinstance(value, Lazy):
        return value._describe()
    adapter = arrays.owner_of(value)
    return adapter.target(value) if adapter and has_values(value) else None


def _stored(opened: Opened, subtree: str | None, rename: Rename | None) -> Iterator[Offer]:
    source = opened.source
    with naming(source.name):
        selection = Selection(source.manifest, subtree)
        if rename is not None:
            selection.rename(rename)
        names = paths.tensor_names(selection.nodes, list(paths.walk(selection.nodes, selection.root, repeat=True)))
    return (Offer(name, printable(source.name), opened.lazy(index)._describe()) for name, index in names.items())


def _in_memory(state: Mapping[Any, Any], subtree: str | None, rename: Rename | None) -> Iterator[Offer]:
    stem = f"{subtree.strip('/')}/" if subtree else ""
    renamed = patterns.renamer(rename or {}, stem)
    for path, value in _leaves(state, ""):
        name = renamed(path.removeprefix(stem)) if path.startswith(stem) else None
        if name is not None and (array := describe(value)):
            yield Offer(name, "the given dict", array)


def _leaves(state: Mapping[Any, Any], stem: str) -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        yield from _leaves(value, f"{stem}{key}/") if isinstance(value, Mapping) else [(f"{stem}{key}", value)]
