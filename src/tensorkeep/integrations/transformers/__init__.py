"""Whole, checked checkpoints for `Trainer`, and folders for `from_pretrained`. Tested with transformers 5.27."""

from tensorkeep.errors import missing_extra

try:
    from tensorkeep.integrations.transformers.trainer import TensorkeepMixin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(missing_extra(str(error.name), "transformers"), name=error.name) from error

from tensorkeep.integrations.transformers.pretrained import export

__all__ = ["TensorkeepMixin", "export"]
