"""From chosen nodes to what our own writer takes. Nodes are copied as they are, so nothing is lost or imported."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tensorkeep.arrays.base import Array
from tensorkeep.converting.choice import Choice
from tensorkeep.format import paths, scalars
from tensorkeep.format.check import check
from tensorkeep.format.manifest import Blob, Composite, Manifest, Node, Optimizer, Piece, Scalar, Slot, Stored, Tensor
from tensorkeep.transfer.writes import Content
from tensorkeep.tree import blobs, sharing
from tensorkeep.tree.encode import Encoded, Item

_Large = tuple[str, Stored, Content]  # a blob's kind, and its bytes


def whole(choice: Choice) -> Encoded:
    large = {index: found for index in choice.reached if (found := _large(choice, index))}
    # The numbers of a list that has become a blob need no nodes.
    kept, pending = set(), [choice.root]
    while pending:
        if (index := pending.pop()) not in kept:
            kept.add(index)
            if type(node := choice.nodes[index]) is Composite and index not in large:
                pending += node.args + node.held()
    numbers = {index: number for number, index in enumerate(sorted(kept))}
    nodes = [None if index in large else _renumbered(choice.nodes[index], numbers) for index in numbers]
    optimizers = [
        Optimizer(numbers[one.node], [Slot(slot.shape, _number(slot.parameter, numbers)) for slot in one.slots])
        for one in choice.source.manifest.optimizers
        if one.node in kept
    ]
    manifest = Manifest(numbers[choice.root], nodes, [], optimizers)
    arrays = {numbers[index]: array for index, array in choice.arrays.items()}
    return _encoded(manifest, arrays, {numbers[index]: found for index, found in large.items() if index in kept})


def flat(entries: Mapping[str, Array]) -> Encoded:
    """A dict in which each tensor is an entry under its own name, as a stock reader needs it."""
    count = len(entries)
    nodes: list[Node] = [*entries, *(Tensor(number, "torch") for number in range(count))]
    nodes.append(Composite("dict", keys=tuple(range(count)), values=tuple(range(count, 2 * count))))
    tensors = [Stored(array.dtype.name, array.shape, [Piece("")]) for array in entries.values()]
    return Encoded(Manifest(2 * count, nodes, tensors), [Item(name, "tensor", one) for name, one in entries.items()])


def _encoded(manifest: Manifest, arrays: Mapping[int, Array], large: Mapping[int, _Large]) -> Encoded:
    nodes, indices, items = manifest.nodes, list(arrays), []
    storings = sharing.plan(list(arrays.values()))
    for number, storing in enumerate(storings):
        manifest.tensors.append(storing.stored)
        for position, view in storing.views.items():
            nodes[indices[position]] = msgspec.structs.replace(arrays[indices[position]].node, stored=number, view=view)
    for index, (kind, stored, _) in large.items():
        nodes[index] = Blob(kind, len(manifest.tensors))
        manifest.tensors.append(stored)
    visits = list(paths.walk(nodes, manifest.root))
    names = {index: name for name, index in reversed(paths.tensor_names(nodes, visits).items())}
    for storing in storings:
        name = names[indices[min(storing.views) if storing.owner is None else storing.owner]]
        items.append(Item(name, "span" if storing.owner is None else "tensor", storing.content))
    first_paths, blob_names = {visit.node: visit.path for visit in reversed(visits)}, paths.Names()
    items += [Item(blob_names.take(first_paths.get(index, "")), "blob", found[2]) for index, found in large.items()]
    for stored in manifest.tensors:
        stored.pieces = [Piece("")]
    check(manifest)
    return Encoded(manifest, items)


def _large(choice: Choice, index: int) -> _Large | None:
    """Another format's reader may have kept in its nodes what is too large for our manifest."""
    node = choice.nodes[index]
    if type(node) is Blob:
        array = choice.blob(node)
        return node.kind, Stored(array.dtype.name, array.shape, []), array
    value: Any = node
    if type(node) is Scalar:
        value = scalars.decode(node)
    elif type(node) is Composite and node.kind in ("list", "tuple") and node.state is None:
        value = _numbers(choice.nodes, node.args or node.items, tuple if node.kind == "tuple" else list)
    if (found := blobs.content_of(value)) is None:
        return None
    dtype, content = found
    return type(value).__name__, Stored(dtype.name, (content.nbytes // dtype.itemsize,), []), content


def _numbers(nodes: Sequence[Node], members: Sequence[int], cls: type) -> Any:
    found = (nodes[member] for member in members)
    return cls(scalars.decode(one) if type(one) is Scalar else one for one in found)


def _number(index: int | None, numbers: Mapping[int, int]) -> int | None:
    return None if index is None else numbers.get(index)


def _renumbered(node: Node, numbers: Mapping[int, int]) -> Node:
    if type(node) is not Composite:
        return node
    parts = {part: tuple(map(numbers.__getitem__, getattr(node, part))) for part in ("args", "items", "keys", "values")}
    return msgspec.structs.replace(node, **parts, state=_number(node.state, numbers))
