"""The ranks of a collective call, and how they come to agree."""

import sys
from typing import Any

from tensorkeep.groups.base import Alone, Group


def group_of(given: Any) -> Group:
    """What a caller means by `group=`."""
    if given is None:
        return Alone()
    if isinstance(given, Group):
        return given
    if isinstance(given, str) and given == "jax":
        from tensorkeep.groups.jax_group import JaxGroup

        return JaxGroup()
    if isinstance(given, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        from tensorkeep.groups.torch_group import TorchGroup

        return TorchGroup(given)
    raise TypeError(
        f'group= takes "jax", or a torch process group that this rank is in, such as torch.distributed.group.WORLD. '
        f"It was given {given!r}."
    )
