"""An open checkpoint, whose index has been read and whose tensors have not."""

from functools import cached_property
from typing import Any

from tensorkeep.arrays.lazy import Lazy
from tensorkeep.errors import naming
from tensorkeep.format import paths
from tensorkeep.transfer.source import Source
from tensorkeep.tree.build import Builder, Options
from tensorkeep.tree.stored import Opened


class Checkpoint:
    """What `tensorkeep.open` returns. Use it in a `with` block, and read its tensors inside that."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._opened = Opened(source)

    @property
    def format(self) -> str:
        """Such as "tensorkeep", "safetensors" or "torch": what the content says that it is."""
        return self._source.format

    @property
    def metadata(self) -> dict[str, str]:
        """What the save was given as `metadata=`."""
        return dict(self._source.metadata)

    @cached_property
    def tree(self) -> Any:
        """The state, with each tensor as a `Lazy` and each object as an `Opaque`. Saving it loses nothing."""
        source, manifest, opened = self._opened.source, self._source.manifest, self._opened
        with naming(source.name):
            builder = Builder(source, manifest.nodes, manifest.root, Options(opened=opened))
            (tree,) = builder.build([manifest.root])
        for optimizer in manifest.optimizers:
            slots = [(s.shape, None if s.parameter is None else opened.lazy(s.parameter)) for s in optimizer.slots]
            if optimizer.node in builder.values:
                opened.optimizers.append((builder.values[optimizer.node], slots))
        return tree

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        """Every tensor by its path, in the tree's order. A tied one is there under each of its paths."""
        nodes = self._source.manifest.nodes
        with naming(self._source.name):
            names = paths.tensor_names(nodes, list(paths.walk(nodes, self._source.manifest.root, repeat=True)))
        return {name: self._opened.lazy(index) for name, index in names.items()}

    def close(self) -> None:
        """Close the files. A file object is left open, at the checkpoint's end."""
        try:
            if not self._source.closed:
                self._source.finish()
        finally:
            self._source.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._source.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self._source.name!r}>"
