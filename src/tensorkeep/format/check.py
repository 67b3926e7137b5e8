"""Checks a manifest before anything is allocated or built from it.

Once it has passed, every index is in range, every view lies within its stored tensor, and building
the tree takes work in proportion to the size of the checkpoint.
"""

import math
from collections import Counter

from tensorkeep import dtypes, strides
from tensorkeep.errors import FormatError, LimitError, place, quote
from tensorkeep.format import limits, paths, scalars
from tensorkeep.format.manifest import (
    Blob,
    Composite,
    Manifest,
    Scalar,
    Stored,
    Tensor,
    View,
    malformed,
)
from tensorkeep.format.schedule import Schedule, schedule, too_deep

PIECE_ALIGNMENT = 4096

# Work is counted in words of eight bytes. Hashing or copying this many takes a fraction of a second.
_SPARE_WORK = 1 << 22
_WORK_FOR_EACH_WORD = 32
# These keep their arguments as they are. Any other kind of the table reads or copies them.
_KEEP_ARGUMENTS = frozenset({"tuple", "BytesIO", "numpy.objects", "slice"})


def check(manifest: Manifest) -> None:
    """Raises one of our errors, or `CircularError`."""
    for stored in manifest.tensors:
        _check_stored(stored)
    _check_nodes(manifest)
    _check_work(manifest, schedule(manifest.nodes, [manifest.root]))


def check_shape(dtype: str, shape: strides.Shape) -> int:
    """Return the size of one element, if NumPy and torch can describe such a tensor."""
    try:
        itemsize = dtypes.lookup(dtype).itemsize
    except ValueError as error:
        raise FormatError(f"cannot read the dtype {quote(dtype)}: {error}.") from None
    if len(shape) > limits.RANK:
        raise LimitError(f"a tensor has {len(shape)} axes, and the limit is {limits.RANK}.")
    if math.prod(filter(None, shape)) * max(itemsize, 1) > limits.SIZE:
        raise LimitError("a tensor's size does not fit in 63 bits.")
    return itemsize


def _check_stored(stored: Stored) -> None:
    itemsize = check_shape(stored.dtype, stored.shape)
    if stored.strides is not None and not (
        len(stored.strides) == len(stored.shape) and strides.is_compact(stored.shape, stored.strides, itemsize)
    ):
        raise malformed("strides reach outside their tensor")
    if not stored.pieces or stored.pieces[0].start:
        raise malformed("a tensor lacks its first piece")
    for before, piece in zip(stored.pieces, stored.pieces[1:], strict=False):
        if not before.start < piece.start < stored.nbytes or piece.start % PIECE_ALIGNMENT:
            raise malformed("the pieces of a tensor do not tile it")


def _check_view(view: View, stored: Stored) -> None:
    itemsize = check_shape(view.dtype, view.shape)
    if len(view.strides) != len(view.shape) or stored.strides is not None:
        raise malformed("a view does not fit its tensor")
    low, high = strides.reach(view.shape, view.strides, itemsize)
    if view.offset + low < 0 or view.offset + high > stored.nbytes:
        raise malformed("a view reaches outside its tensor")


def _check_nodes(manifest: Manifest) -> None:
    count, tensors = len(manifest.nodes), manifest.tensors
    if manifest.root >= count:
        raise malformed("the root is missing")
    for node in manifest.nodes:
        if type(node) is Composite:
            if len(node.keys) != len(node.values) or max(node.args + node.held(), default=0) >= count:
                raise malformed("a node refers to one that is missing")
        elif isinstance(node, (Tensor, Blob)) and node.stored >= len(tensors):
            raise malformed("a node refers to a tensor that is missing")
        elif type(node) is Tensor and node.view:
            _check_view(node.view, tensors[node.stored])
        elif type(node) is Blob:
            stored = tensors[node.stored]
            if len(stored.shape) != 1 or stored.dtype not in scalars.BLOB_DTYPES.get(node.kind, ()):
                raise malformed("a blob does not fit its tensor")
    blobs = Counter(node.stored for node in manifest.nodes if type(node) is Blob)
    if max(blobs.values(), default=0) > 1:
        raise malformed("two blobs share a tensor")
    for optimizer in manifest.optimizers:
        parameters = [slot.parameter for slot in optimizer.slots if slot.parameter is not None]
        if optimizer.node >= count or not all(p < count and type(manifest.nodes[p]) is Tensor for p in parameters):
            raise malformed("an optimizer refers to a node that is missing")


def _check_work(manifest: Manifest, plan: Schedule) -> None:
    """Refuse shared nodes that would blow up when hashed or copied, such as `t = (t, t)` sixty times."""
    nodes = manifest.nodes
    words = {index: _words(manifest, index) for index in plan.leaves}
    heights: dict[int, int] = {}
    left = _SPARE_WORK + _WORK_FOR_EACH_WORD * sum(words.values())
    composites = [(index, node) for index, fill in plan.steps if not fill and type(node := nodes[index]) is Composite]
    for index, node in composites:
        left += _WORK_FOR_EACH_WORD * (len(node.args) + len(node.held()))
        # An object hashes by identity or by code that the caller allowed.
        by_identity = node.name and node.kind != "namedtuple"
        words[index] = 1 if by_identity else min(1 + sum(words[arg] for arg in node.args), limits.SIZE)
        heights[index] = 1 + max((heights.get(arg, 0) for arg in node.args), default=0)
        if heights[index] > limits.NESTING:
            raise too_deep()
    for index, node in composites:
        read = node.keys + (node.items if node.kind == "set" else ())
        if not node.name and node.kind not in _KEEP_ARGUMENTS:
            read += node.args
        left -= sum(words[child] for child in read)
        if type(state := None if node.state is None else nodes[node.state]) is Composite:
            left -= len(state.keys)  # each owner of a shared state copies it
        if left < 0:
            raise LimitError(
                f"{place(paths.path_of(nodes, manifest.root, index))} is made of values that are "
                "shared so often that hashing or copying them would not end in reasonable time."
            )


def _words(manifest: Manifest, index: int) -> int:
    node = manifest.nodes[index]
    if type(node) is Blob:
        return 1 + manifest.tensors[node.stored].nbytes // 8
    if type(node) is Scalar:
        return 1 + len(node.data) // 8
    return 1 + len(node) // 8 if type(node) is str else 1
