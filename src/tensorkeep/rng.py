"""The process's global random generators, as one stateful object."""

import random
import sys
from importlib.util import find_spec
from typing import Any

import numpy as np

from tensorkeep.errors import warn


class RNG:
    """The global generators of Python, NumPy, torch and torch's accelerator.

    Put `RNG()` in a state: a save records them, and a restore sets them. torch's are recorded only
    if torch has been imported, and the accelerator's only if it has been started.
    """

    def state_dict(self) -> dict[str, Any]:
        numpy: Any = np.random.get_state(legacy=False)
        # Lists and bytes, which `device=`, `dtype=` and `framework=` leave alone.
        numpy["state"] = {
            key: part.tolist() if isinstance(part, np.ndarray) else part for key, part in numpy["state"].items()
        }
        state = {"python": random.getstate(), "numpy": numpy, "torch": None, "accelerator": None}
        if torch := sys.modules.get("torch"):
            from tensorkeep.arrays.torch_kinds import state_bytes

            state["torch"] = state_bytes(torch.get_rng_state())
            kind, backend = _accelerator(torch)
            if backend and getattr(backend, "is_initialized", backend.is_available)():
                devices = [state_bytes(backend.get_rng_state(index)) for index in range(backend.device_count())]
                state["accelerator"] = {"type": kind, "devices": devices}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from tensorkeep.arrays.numpy_kinds import check_position

        check_position(state["numpy"])
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if state["torch"] is None or not find_spec("torch"):
            return
        import torch

        from tensorkeep.arrays.torch_kinds import state_tensor

        torch.set_rng_state(state_tensor(state["torch"]))
        if saved := state["accelerator"]:
            kind, backend = _accelerator(torch)
            count = backend.device_count() if backend and kind == saved["type"] else 0
            for index, device in enumerate(saved["devices"][:count]):
                backend.set_rng_state(state_tensor(device), index)
            if count != len(saved["devices"]):
                warn(
                    f"the checkpoint has the random state of {len(saved['devices'])} devices of type "
                    f"{saved['type']!r}, and this process has {count}, so random draws may differ."
                )


def _accelerator(torch: Any) -> tuple[str | None, Any]:
    device = torch.accelerator.current_accelerator()
    return (device.type, torch.get_device_module(device)) if device else (None, None)
