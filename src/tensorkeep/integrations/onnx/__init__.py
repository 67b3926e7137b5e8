"""Export to ONNX, with the weights streamed from a checkpoint. Tested with torch 2.13, onnx 1.24 and onnx-ir 1.2."""

import os
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import missing_extra, naming, require_release
from tensorkeep.locations import StorageOptions
from tensorkeep.transfer.progress import Progress, metering
from tensorkeep.tree.patterns import Rename

try:
    import onnx_ir
    import onnxscript

    from tensorkeep.integrations.onnx import exported, matching, tracing
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(missing_extra(str(error.name), "onnx"), name=error.name) from error

from tensorkeep.integrations.onnx.weights import Weights
from tensorkeep.integrations.onnx.writing import Destination

__all__ = ["attach", "export"]

# Older ones leave no trace of an optimizer that has folded weights.
require_release(onnx_ir, 1, 2)
require_release(onnxscript, 0, 7)


def export(
    model: Any,
    args: Any,
    f: str | os.PathLike[str],
    *,
    weights: Any = None,
    subtree: str | None = None,
    rename: Rename | None = None,
    buffers: Mapping[str, Any] | None = None,
    dtype: Any = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> None:
    """Export a model, and replace `f` and its external data in one step. The model is left as it was.

    Args:
        model: A module or an `ExportedProgram`. Any of its tensors may be on the meta device.
        args: Example inputs, on the CPU.
        f: The path of the ONNX file.
        weights: What `tensorkeep.open` reads, a state dict, or a list of these. By default, the model's own.
        subtree: Take the weights from the part at this path in each source, such as "model".
        rename: `{old_prefix: new_prefix}`, or a function from a saved name to the model's or to None.
        buffers: Values, by name, for the tensors that the graph uses and a state dict leaves out.
        dtype: Let floating weights be cast to this dtype, where the model has it.
        progress: True for a bar, or a function that is given the bytes done and their total.
        storage_options: Settings for an object store that holds the weights.
        options: For `torch.onnx.export`. The optimizer never sees the weights, and so folds none.

    Raises:
        MismatchError: Weights are missing, do not fit or disagree. It lists them all, and nothing has been written.
        CorruptError: A source is damaged. The previous model is still there.
    """
    destination = Destination(f, weights)
    with naming(destination.name), Weights(weights, subtree, rename, buffers, dtype, storage_options) as offered:
        graph = tracing.trace(model, args, offered, options)
        contents = matching.match(graph, offered)
        with metering(progress, "exporting") as meter:
            destination.write(graph.model, contents, meter)


def attach(
    model_or_program: Any,
    weights: Any,
    f: str | os.PathLike[str],
    *,
    subtree: str | None = None,
    rename: Rename | None = None,
    buffers: Mapping[str, Any] | None = None,
    dtype: Any = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write a graph that was exported with `optimize=False` to `f`, with these weights. The rest is as in `export`.

    Args:
        model_or_program: An `ONNXProgram`, an `onnx_ir.Model`, an `onnx.ModelProto` or the path of an ONNX file.
            It is left as it was, unless it is `f`.

    Raises:
        MismatchError: As in `export`, or the graph has been optimized, and so has other weights folded into it.
    """
    destination = Destination(f, weights)
    with naming(destination.name), Weights(weights, subtree, rename, buffers, dtype, storage_options) as offered:
        graph = exported.read(model_or_program, offered)
        contents = matching.match(graph, offered)
        with metering(progress, "exporting") as meter:
            destination.write(graph.model, contents, meter)
