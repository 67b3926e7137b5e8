"""Saves and loads JAX arrays beside Orbax, in turns, and prints ratios from one run."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import machine
import numpy as np
import orbax.checkpoint as ocp
import race
import tables
import weights
import xxhash
from race import OURS, Contender, synced

import tensorkeep as tk

ORBAX = {"Orbax": True, "Orbax, uncompressed": False}


@cache
def checkpointer(compress):
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=compress))


def orbax_save(compress, state, path):
    checkpointer(compress).save(path, state)


def orbax_load(compress, path, target):
    arguments = ocp.checkpoint_utils.construct_restore_args(target)
    return checkpointer(compress).restore(path, target, restore_args=arguments)


def by_rows(shape):
    """An array's rows are cut among the devices, if they divide."""
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    return jax.NamedSharding(mesh, jax.P() if shape[0] % mesh.size else jax.P("rows"))


def target_of(shapes):
    """Also starts JAX's devices and Orbax, which is not timed."""
    for compress in ORBAX.values():
        checkpointer(compress)
    jax.device_put(np.zeros(1)).block_until_ready()
    return [{name: jax.ShapeDtypeStruct(shape, "float32", sharding=by_rows(shape)) for name, shape in shapes.items()}]


def finished(load):
    return lambda path, target: jax.block_until_ready(load(path, target))


def fingerprint(state):
    assert all(array.sharding.is_equivalent_to(by_rows(array.shape), array.ndim) for array in state.values())
    return {name: xxhash.xxh3_64_hexdigest(np.asarray(jnp.copy(array))) for name, array in state.items()}


def main():
    parser = race.parser(__doc__)
    parser.add_argument("--devices", type=int, default=1, help="CPU devices to shard over")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    contenders = {OURS: Contender(tk.save, finished(lambda path, target: tk.restore(target, path)))}
    for name, compress in ORBAX.items():
        contenders[name] = Contender(synced(partial(orbax_save, compress)), finished(partial(orbax_load, compress)))
    contest = race.Race(contenders, fingerprint, target_of)
    # In buffers of XLA's own, as training leaves them.
    placed = weights.transformer(options.gigabytes).items()
    state = jax.block_until_ready({n: jnp.copy(jax.device_put(one.numpy(), by_rows(one.shape))) for n, one in placed})
    del placed
    target_of(shapes := {name: array.shape for name, array in state.items()})
    contest.run(state, options, shapes)
    print(
        f"{weights.size_of(state) / 1e9:.2f} GB in {len(state)} arrays on {options.devices} CPU devices; "
        f"{machine.describe()}, JAX {jax.__version__}, Orbax {ocp.__version__}\n"
    )
    tables.seconds_table(contest.seconds, contenders)
    tables.ratio_row(contest.seconds, f"best Orbax / {OURS}", ORBAX, OURS)


if __name__ == "__main__":
    main()
