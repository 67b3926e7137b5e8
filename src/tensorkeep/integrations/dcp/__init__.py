"""A storage writer, a storage reader and a load planner for torch.distributed.checkpoint. Tested with torch 2.13."""

from tensorkeep.errors import missing_extra

try:
    import torch.distributed.checkpoint  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(missing_extra("torch", "torch"), name=error.name) from error

from tensorkeep.integrations.dcp.loading import load
from tensorkeep.integrations.dcp.planner import LoadPlanner
from tensorkeep.integrations.dcp.reader import Reader
from tensorkeep.integrations.dcp.writer import Writer

__all__ = ["LoadPlanner", "Reader", "Writer", "load"]
