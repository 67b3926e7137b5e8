"""A manifest with the contents of its stored tensors: all that a writer needs."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tensorkeep.arrays.base import Array
from tensorkeep.arrays.lazy import MadeArray
from tensorkeep.errors import place
from tensorkeep.format import paths
from tensorkeep.format.manifest import Blob, Manifest, Piece, Stored
from tensorkeep.transfer.writes import Content
from tensorkeep.tree import sharing


class Item(NamedTuple):
    """What a stored tensor's entries are made from."""

    name: str
    role: str  # "tensor" if it is exactly the tensor of that name, or else "span" or "blob"
    content: Content


class Encoded(NamedTuple):
    manifest: Manifest  # each stored tensor has one piece so far, which is yet to be named
    items: list[Item]  # one for each stored tensor


class Large(NamedTuple):
    """A value that becomes a blob."""

    kind: str
    stored: Stored
    content: Content


def with_contents(manifest: Manifest, arrays: Mapping[int, Array], large: Mapping[int, Large]) -> Encoded:
    """Fill in the nodes at these indices, and the stored tensors, of a manifest that has none yet."""
    nodes, indices, described = manifest.nodes, list(arrays), list(arrays.values())
    storings = sharing.plan(described)
    for number, storing in enumerate(storings):
        for position, view in storing.views.items():
            nodes[indices[position]] = msgspec.structs.replace(described[position].node, stored=number, view=view)
    for number, (index, one) in enumerate(large.items(), len(storings)):
        nodes[index] = Blob(one.kind, number)
    visits, items = list(paths.walk(nodes, manifest.root)), []
    names = {index: name for name, index in reversed(paths.tensor_names(nodes, visits).items())}
    for storing in storings:
        name = names[indices[min(storing.views) if storing.owner is None else storing.owner]]
        if type(storing.content) is MadeArray:
            storing.content.who = f"the Lazy at {place(name)}"
        items.append(Item(name, "span" if storing.owner is None else "tensor", storing.content))
    first_paths = {visit.node: visit.path for visit in reversed(visits) if visit.node in large}
    blob_names = paths.Names()
    items += [Item(blob_names.take(first_paths.get(index, "")), "blob", one.content) for index, one in large.items()]
    manifest.tensors = [*(storing.stored for storing in storings), *(one.stored for one in large.values())]
    for stored in manifest.tensors:
        stored.pieces = [Piece("")]
    return Encoded(manifest, items)
