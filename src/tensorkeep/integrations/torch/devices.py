"""`map_location` in all its forms. torch's own function places each storage, so registered backends work too."""

from typing import Any

import torch

from tensorkeep.arrays import torch_kinds
from tensorkeep.arrays.torch_adapter import ADAPTER
from tensorkeep.format.manifest import Tensor
from tensorkeep.format.schedule import schedule
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Builder, Options
from tensorkeep.tree.loading import Want

_UNREAD = Want(ADAPTER, device=torch.device("meta"))


def builder_with_tensors(source: Source, options: Options, map_location: Any) -> Builder:
    """A builder whose torch tensors are, or will be, where `map_location` puts them."""
    nodes, root = source.manifest.nodes, source.manifest.root
    tensors = {index: node for index, node in enumerate(nodes) if type(node) is Tensor and node.framework == "torch"}
    targets = {saved: _target(map_location, saved) for saved in {node.device for node in tensors.values()}}
    builder = Builder(source, nodes, root, options)
    fake = torch._guards.detect_fake_mode(None) is not None
    if not fake and all(target == "cpu" for target in targets.values()):
        return builder
    place = torch.serialization._get_restore_location(map_location)
    for saved, target in targets.items():
        if target and not fake:
            place(torch.UntypedStorage(0, device="cpu"), saved)  # a missing device is refused before any reading
    leaves = schedule(nodes, [root]).leaves
    unread = {index: _UNREAD for index, node in tensors.items() if fake or targets[node.device] == "meta"}
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        builder.build(leaves, unread)  # all in one transfer, which a pipe needs
    placed: dict[tuple[int, int], torch.UntypedStorage] = {}
    for index in leaves:
        if index not in tensors or not (fake or targets[tensors[index].device] not in ("cpu", "meta")):
            continue
        node, tensor = tensors[index], builder.values[index]
        if fake:
            device = targets[node.device] or "cpu"
            moved = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        else:
            storage = tensor.untyped_storage()
            key = (node.stored, storage.data_ptr())
            if key not in placed:
                placed[key] = place(storage, node.device).untyped()
            if placed[key] is storage:
                continue
            moved = torch_kinds.over(placed[key], tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        builder.values[index] = ADAPTER.dress(moved, node)
    return builder


def _target(map_location: Any, saved: str) -> str | None:
    """None if a function decides, which it does once it sees the storage."""
    if map_location is None:
        return saved
    if isinstance(map_location, dict):
        return str(map_location.get(saved, saved))
    return str(map_location) if isinstance(map_location, (str, torch.device)) else None
