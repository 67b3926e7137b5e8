"""Objects that are saved as their state dict."""

from collections import OrderedDict
from typing import Any

from tensorkeep.arrays import torch_modules
from tensorkeep.arrays.base import UnstorableError
from tensorkeep.errors import place
from tensorkeep.per_rank import PerRank
from tensorkeep.rng import RNG


def is_stateful(value: Any) -> bool:
    # Asked of the class, because config objects answer to any attribute.
    cls = type(value)
    return callable(getattr(cls, "state_dict", None)) and callable(getattr(cls, "load_state_dict", None))


def is_per_rank(value: Any) -> bool:
    return isinstance(value, (PerRank, RNG))


class StateDict:
    """An object's state dict, with keys that no `torch.compile` or DDP wrapper shows in."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._raw = self.state = owner.state_dict()
        if torch_modules.is_module(owner) and isinstance(self._raw, dict) and torch_modules.has_wrappers(owner):
            self.state = OrderedDict((self._plain(key), value) for key, value in self._raw.items())
            if len(self.state) != len(self._raw):
                raise UnstorableError("two of its keys are the same once the wrappers' names are taken out")
            if hasattr(self._raw, "_metadata"):
                self.state._metadata = OrderedDict((self._plain(key), v) for key, v in self._raw._metadata.items())

    def load(self, state: Any, path: str | None, versions: Any = None) -> None:
        """Hand the object a state dict that has the keys of `self.state`, and the `_metadata` saved with it."""
        if self.state is not self._raw:
            raw_keys = dict(zip(self.state, self._raw, strict=True))
            state = OrderedDict((raw_keys.get(key, key), value) for key, value in state.items())
        if hasattr(self._raw, "_metadata") and torch_modules.is_module(self.owner):
            saved = (
                {key: one for key, one in versions.items() if type(one) is dict} if isinstance(versions, dict) else {}
            )
            state._metadata = {key: saved.get(self._plain(key), own) for key, own in self._raw._metadata.items()}
        try:
            self.owner.load_state_dict(state)
        except Exception as error:
            note = f"This came from load_state_dict of {place(path or '')}. The target may be partly written."
            error.__dict__.setdefault("__notes__", []).append(note)
            raise

    def _plain(self, key: Any) -> Any:
        return torch_modules.locate(self.owner, key)[0] if isinstance(key, str) else key
