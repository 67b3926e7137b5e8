"""Which classes a load with torch's meaning may build. It never yields an `Opaque`: it refuses before it reads."""

import io
import pickle
import sys
from typing import Any

import torch
from torch import _weights_only_unpickler

from tensorkeep.errors import UnsupportedError, quote
from tensorkeep.format.manifest import Composite, Manifest
from tensorkeep.format.schedule import schedule
from tensorkeep.tree.permit import REFUSED, Permit

_MOST_LISTED = 50


class RefusedError(UnsupportedError, pickle.UnpicklingError):
    """The checkpoint names a class or a function that is not allowed."""


class TorchsOwnError(RefusedError):
    """All that was refused is torch's own, which its unpickler knows how to call safely."""


class Allowing(Permit):
    """Under `weights_only=True`: the caller's `allow`, and torch's safe globals."""

    def __init__(self, allow: tuple[Any, ...]) -> None:
        super().__init__(allow)
        self._safe = _weights_only_unpickler._get_user_allowed_globals()

    def _resolve(self, name: str) -> Any:
        dotted = name.replace(":", ".")
        return self._safe[dotted] if dotted in self._safe else super()._resolve(name)

    def admit(self, manifest: Manifest) -> None:
        """Raise unless every name in the tree is allowed."""
        nodes, own = manifest.nodes, _weights_only_unpickler._get_allowed_globals()
        if not any(type(node) is Composite and node.name for node in nodes):
            return
        named = [nodes[index] for index, _ in schedule(nodes, [manifest.root]).steps]
        kinds: dict[str, set[str]] = {}
        for node in named:
            if type(node) is Composite and node.name:
                kinds.setdefault(node.name.replace(":", "."), set()).add(node.kind)
        for name, uses in kinds.items():
            if uses == {"global"} and isinstance(own.get(name), type):  # a mention of torch.Tensor, say
                self._safe.setdefault(name, own[name])
            elif uses == {"torch.subclass"} and self.resolve(name) is REFUSED and _is_parameter_class(name):
                self._safe[name] = torch.nn.Parameter  # which is what torch would have saved it as
        if refused := [name for name in kinds if self.resolve(name) is REFUSED]:
            error = TorchsOwnError if all(name in own for name in refused) else RefusedError
            listed = ", ".join(map(quote, refused[:_MOST_LISTED])) + (", ..." if len(refused) > _MOST_LISTED else "")
            raise error(
                f"Weights only load failed: these are not allowed: [{listed}]. If you trust them, pass that list as "
                "allow= to the patch or the plug-in, or the classes to torch.serialization.add_safe_globals. "
                "weights_only=False builds anything, and so lets the file run any code."
            )

    def for_torch(self, allow: tuple[Any, ...]) -> torch.serialization.safe_globals:
        """Lends `allow` to torch's unpickler. Leaving the block takes away all that it names, so none is safe yet."""
        entries = [
            (self.resolve(entry), entry.replace(":", ".")) if isinstance(entry, str) else entry for entry in allow
        ]
        entries += [entry[0] for entry in entries if type(entry) is tuple]
        safe = torch.serialization.get_safe_globals()
        return torch.serialization.safe_globals([entry for entry in entries if entry not in safe])


class Trusting(Permit):
    """Under `weights_only=False`. An unpickler finds each name, since the caller's may refuse or redirect some."""

    def __init__(self, pickle_module: Any) -> None:
        super().__init__(trust=True)
        self._module = pickle_module or pickle
        self._found: dict[str, Any] = {}

    def resolve(self, name: str) -> Any:
        if name not in self._found:
            module, _, qualified = name.partition(":")
            texts = b"".join(map(_pickled_text, (module, qualified)))
            program = pickle.PROTO + b"\4" + texts + pickle.STACK_GLOBAL + pickle.STOP
            try:
                self._found[name] = self._module.Unpickler(io.BytesIO(program)).load()
            except Exception as error:
                raise UnsupportedError(f"{quote(f'{module}.{qualified}')} cannot be imported.") from error
        return self._found[name]


def _is_parameter_class(name: str) -> bool:
    """Among the modules that are imported already, and without running any of their code."""
    module, _, last = name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(last)
    return isinstance(found, type) and issubclass(found, torch.nn.Parameter)


def _pickled_text(text: str) -> bytes:
    data = text.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
