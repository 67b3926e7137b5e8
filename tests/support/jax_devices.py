"""Eight CPU devices, which JAX must be asked for before its first use, and exact comparison of pytrees."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


def sharding(grid, *spec):
    """Over the first devices, laid out as `grid`, whose axes are "x" and "y"."""
    devices = np.array(jax.devices()[: np.prod(grid)]).reshape(grid)
    return NamedSharding(Mesh(devices, ("x", "y")[: len(grid)]), PartitionSpec(*spec))


def facts(leaf):
    if not isinstance(leaf, jax.Array):
        return (leaf.dtype, leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else (type(leaf), leaf)
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    values = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return "jax", leaf.dtype, leaf.shape, leaf.aval.weak_type, values.tobytes()


def assert_same_tree(expected, found):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True):
        assert facts(other) == facts(one), jax.tree_util.keystr(path)
