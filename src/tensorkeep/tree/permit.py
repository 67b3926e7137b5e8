"""`allow=` and `trust=`: the only way from a name in a file to a class or a function."""

import enum
import pkgutil
from collections.abc import Iterable
from typing import Any

from tensorkeep.errors import UnsupportedError, quote

REFUSED = object()


class Permit:
    def __init__(self, allow: Iterable[Any] = (), *, trust: bool = False) -> None:
        if not isinstance(trust, bool):
            raise TypeError(f"trust must be True or False, not {trust!r}")
        self._trust = trust
        self._names: list[str] = []
        self._objects: dict[str, Any] = {}
        for entry in [allow] if isinstance(allow, (str, type)) or callable(allow) else allow:
            if isinstance(entry, str):
                self._names.append(entry.replace(":", "."))
            elif name := _dotted(entry):
                self._objects[name] = entry
            else:
                raise TypeError(f"allow takes classes, functions and dotted names, not {entry!r}")

    def resolve(self, name: str) -> Any:
        """What a node's name stands for, or `REFUSED`. Only names that the caller gave are imported."""
        found = self._resolve(name)
        if found is REFUSED and "." in name.partition(":")[2]:
            # Some pickles name an enum's members, which come with their class.
            owner, _, member = name.rpartition(".")
            if isinstance(cls := self._resolve(owner), enum.EnumMeta):
                members: Any = cls.__members__
                return members.get(member, REFUSED)
        return found

    def _resolve(self, name: str) -> Any:
        dotted = name.replace(":", ".")
        if dotted in self._objects:
            return self._objects[dotted]
        if self._trust or dotted in self._names:
            return _import(name)
        # The caller may know it by its public name, such as torch.utils.data.DataLoader.
        for alias in self._names:
            if alias.rpartition(".")[2] == dotted.rpartition(".")[2]:
                try:
                    found = _import(alias)
                except UnsupportedError:
                    continue
                if _dotted(found) == dotted:
                    return found
        return REFUSED


def _dotted(named: Any) -> str | None:
    if isinstance(owner := getattr(named, "__self__", None), type):  # a class method
        return f"{_dotted(owner)}.{named.__name__}"
    qualified = getattr(named, "__qualname__", None)
    return f"{named.__module__}.{qualified}" if isinstance(qualified, str) else None


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UnsupportedError(
            f"{quote(name.replace(':', '.'))} is allowed, but cannot be imported ({quote(str(error))}). "
            "Without allow= or trust=, it loads as an Opaque whose fields and tensors can be read."
        ) from error
