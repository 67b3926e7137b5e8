"""Finishes a load that the Trainer left incomplete, or refuses it. The Trainer itself would only log a line.

`save_pretrained` writes some models, such as mixtures of experts, in their published layout. The Trainer loads
with `load_state_dict`, which passes those weights over. Only `from_pretrained` knows the way back.
"""

import copy
from functools import reduce
from typing import Any

import torch
from transformers import PreTrainedModel

from tensorkeep.errors import MismatchError, printable, quote


def complete(model: Any, folder: str, load_result: Any) -> Any:
    """Returns what is still missing or unexpected, and harmless: ties, and frozen weights that were never saved."""
    state, missing = model.state_dict(keep_vars=True), set(load_result.missing_keys)
    loaded = {id(tensor) for name, tensor in state.items() if name not in missing}
    missing -= set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    lost = {name: tensor for name, tensor in state.items() if name in missing and id(tensor) not in loaded}
    if lost and load_result.unexpected_keys and isinstance(model, PreTrainedModel):
        # Wide enough for each of them, so that no bit is lost on the way.
        floats = [tensor.dtype for tensor in lost.values() if tensor.is_floating_point()]
        twin, report = type(model).from_pretrained(
            folder,
            config=copy.deepcopy(model.config),
            dtype=reduce(torch.promote_types, floats, model.dtype),
            output_loading_info=True,
        )
        found = {k: v for k, v in twin.state_dict().items() if k in lost and k not in report["missing_keys"]}
        model.load_state_dict(found, strict=False)
        lost = {name: tensor for name, tensor in lost.items() if name not in found}
        still_missing = [name for name in load_result.missing_keys if name not in found]
        load_result = type(load_result)(still_missing, sorted(report["unexpected_keys"]))
    if trained := [name for name, tensor in lost.items() if getattr(tensor, "requires_grad", False)]:
        lines = "".join(f"\n  {quote(name)}" for name in trained)
        raise MismatchError(
            f"{printable(folder)}: this checkpoint is of another model, and lacks these weights:{lines}\n"
            "To start a new run from the weights that it has, use from_pretrained."
        )
    return load_result
