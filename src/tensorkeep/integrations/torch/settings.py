"""The options of a patch or a plug-in. They are checked when given, and not hours later at the first save."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.locations import Place
from tensorkeep.saving import Save
from tensorkeep.tree.permit import Permit

_FOR_LOADS_ONLY = ("trust", "verify")


@dataclass(frozen=True, eq=False)
class Settings:
    allow: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(cls, allow: Iterable[Any], options: Mapping[str, Any]) -> "Settings":
        alone = isinstance(allow, str) or callable(allow)
        settings = cls((allow,) if alone else tuple(allow), dict(options))
        Permit(settings.allow, trust=options.get("trust", False))
        settings.save("unused")
        return settings

    @property
    def durable(self) -> bool:
        return bool(self.options.get("durable", True))

    def place(self, source: Any) -> Place:
        return Place(source, "read", self.options.get("io", "auto"), self.options.get("storage_options"))

    def save(self, dest: Any) -> Save:
        return Save(dest, **{name: value for name, value in self.options.items() if name not in _FOR_LOADS_ONLY})
