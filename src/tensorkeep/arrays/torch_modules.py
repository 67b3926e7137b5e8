"""torch's modules and optimizers. Nothing here imports torch: it is only met in a process that has."""

import sys
from collections.abc import Iterator
from typing import Any

# Each wrapper's module, its class, and the child that it wraps.
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
)


def is_module(value: Any) -> bool:
    return _is_a(value, "torch.nn", "Module")


def is_optimizer(value: Any) -> bool:
    return _is_a(value, "torch.optim", "Optimizer")


def is_tensor(value: Any) -> bool:
    return _is_a(value, "torch", "Tensor")


def is_generator(value: Any) -> bool:
    return _is_a(value, "torch", "Generator")


def is_uninitialized(value: Any) -> bool:
    return _is_a(value, "torch.nn.parameter", "UninitializedTensorMixin")


def optimizer_parameters(value: Any, state: Any) -> list[list[Any]] | None:
    """An optimizer's parameters by group, if `state` has the usual form, which lists them by position."""
    if not is_optimizer(value) or not isinstance(state, dict):
        return None
    groups = [list(group["params"]) for group in value.param_groups]
    usual = isinstance(state.get("state"), dict) and slot_ids(state.get("param_groups")) is not None
    return groups if usual and list(map(len, groups)) == [len(g["params"]) for g in state["param_groups"]] else None


def slot_ids(groups: Any) -> list[list[int]] | None:
    """The numbers that a state dict's `param_groups` give the parameters."""
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    ids = [group.get("params") for group in groups]
    return ids if all(isinstance(row, list) and all(type(slot) is int for slot in row) for row in ids) else None


def own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    """Parameters and buffers, under keys that no wrapper shows in."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        yield locate(module, name)[0], tensor


def broadcast_buffers(module: Any) -> Iterator[Any]:
    """The buffers that DDP is about to overwrite with another rank's, such as a batch norm's statistics."""
    for child in module.modules():
        is_ddp = _is_a(child, "torch.nn.parallel", "DistributedDataParallel")
        if is_ddp and child.broadcast_buffers and child.process_group.rank() > 0:
            yield from (one for name, one in child.module.named_buffers() if name not in child.parameters_to_ignore)


def has_wrappers(module: Any) -> bool:
    return any(_wrapped_child(child) for child in module.modules())


def locate(module: Any, key: str) -> tuple[str, Any]:
    """A state dict's key without the wrappers on its way, and the module that it belongs to."""
    parts, kept = key.split("."), []
    while parts:
        part, inner = parts[0], _wrapped_child(module)
        if inner and part != inner:  # the wrapper has already left its name out
            module = module._modules[inner]
        elif part not in module._modules or module._modules[part] is None:
            break
        else:
            module = module._modules[parts.pop(0)]
            kept += [] if inner else [part]
    return ".".join(kept + parts), module


def is_made_on_load(module: Any, key: Any, value: Any) -> bool:
    """Whether an entry of a module's state dict takes its type or shape from what is loaded."""
    if not isinstance(key, str):
        return False
    if key.rpartition(".")[2] == "_extra_state" or is_uninitialized(value):
        return True
    if not is_tensor(value) or value.numel() > 1:
        return False
    owner = locate(module, key)[1]
    if not value.numel():
        return type(owner)._load_from_state_dict is not sys.modules["torch.nn"].Module._load_from_state_dict
    # A fresh fake quantizer has one scale, and a trained one has one for each channel.
    return _is_a(owner, "torch.ao.quantization.fake_quantize", "FakeQuantizeBase")


def _wrapped_child(module: Any) -> str | None:
    return next((child for home, name, child in _WRAPPERS if _is_a(module, home, name)), None)


def _is_a(value: Any, home: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(home), name, ()))
