"""Where things are in a Megatron checkpoint. Ours has the keys of the stock one, so one load reads both."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tensorkeep.errors import naming
from tensorkeep.integrations.dcp.saved import Saved
from tensorkeep.locations import Place
from tensorkeep.native.folder import MANIFEST
from tensorkeep.stores.base import IO

BACKEND, VERSION = "tensorkeep", 1  # which Megatron notes in metadata.json
COMMON = "common.pt"  # Megatron's file of what is not sharded, and the key of our copy
COMMON_HASH = "megatron.common"  # of that file, in the checkpoint's metadata
COMMON_OBJECT = "common_state/shard_0_1"  # where newer versions have it instead
OBJECT_KEY = re.compile(r"(.*)/shard_([0-9.]*)_([0-9.]*)", re.DOTALL)
STOCK_INDEX = ".metadata"


def stock_files(folder: Any) -> list[str]:
    """The index first."""
    data = [name for name in os.listdir(folder) if name.endswith(".distcp")]
    return [STOCK_INDEX, *data] if data and os.path.exists(os.path.join(folder, STOCK_INDEX)) else []


def is_ours(folder: Any) -> bool:
    """Our save removes a stock one, and the stock save leaves ours. So if both are there, the stock one is newer."""
    return os.path.exists(os.path.join(folder, MANIFEST)) and not stock_files(folder)


@contextmanager
def opened(folder: Any, io: IO = "auto") -> Iterator[Saved]:
    place = Place(folder, "read", io)
    with naming(place.name), closing(place.open("dcp" if stock_files(folder) else None, hold=True)) as source:
        yield Saved(source)


def sharded(saved: Saved) -> dict[str, int]:
    """The nodes of the sharded tensors and objects."""
    common = {COMMON, *getattr(saved.source, "common_keys", ())}
    return {key: node for key, node in saved.top().items() if type(key) is str and key not in common}
