"""Saves and loads JAX arrays beside Orbax, interleaved, and prints ratios from one run."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import machine
import numpy as np
import orbax.checkpoint as ocp
import xxhash
from contenders import OURS, Contender, synced
from speed import COLUMNS, size_of, timed, transformer

import tensorkeep as tk


def orbax(**options):
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))

    def load(path, target):
        return checkpointer.restore(path, target, restore_args=ocp.checkpoint_utils.construct_restore_args(target))

    return Contender(synced(lambda state, path: checkpointer.save(path, state)), load)


CONTENDERS = {OURS: Contender(tk.save, lambda path, target: tk.restore(target, path))}


def rows():
    """Each array's rows are cut among the devices, if they divide."""
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    return lambda shape: jax.NamedSharding(mesh, jax.P() if shape[0] % mesh.size else jax.P("rows"))


def weights(gigabytes):
    """In buffers of XLA's own, as training leaves them. Below a transformer's embedding, one small matrix."""
    state = transformer(gigabytes) if gigabytes > 0.3 else {"w": np.random.default_rng(0).random((256, 256), "f")}
    sharding = rows()
    placed = {name: jnp.copy(jax.device_put(np.asarray(one), sharding(one.shape))) for name, one in state.items()}
    return jax.block_until_ready(placed)


def fingerprint(state):
    return {name: xxhash.xxh3_64_hexdigest(np.asarray(jnp.copy(array))) for name, array in state.items()}


def load_here(name, path, column):
    """One load, in a process that has done none: a second would reuse the allocator's memory."""
    sharding, warm = rows(), column == "warm load"
    shapes = json.load(sys.stdin)
    target = {key: jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(shape)) for key, shape in shapes.items()}
    (machine.cache if warm else machine.evict)(path)
    share = machine.cached_share(path)
    if abs(share - warm) > 0.02:
        sys.exit(f"{share:.0%} of {path} is cached before a {column}; choose a --folder on a real disk")
    payload = sum(4 * one.size for one in target.values())
    state, seconds, _ = timed(lambda: jax.block_until_ready(CONTENDERS[name].load(path, target)), payload)
    assert all(state[key].sharding == one.sharding for key, one in target.items())
    print(json.dumps({"seconds": seconds, "fingerprint": fingerprint(state)}))


def one_round(state, folder, order, results):
    expected, shapes = fingerprint(state), json.dumps({name: array.shape for name, array in state.items()})
    path = folder / "checkpoint"
    for name in order:
        results[name, "save"].append(timed(lambda: CONTENDERS[name].save(state, path), size_of(state))[1])  # noqa: B023
        for column in COLUMNS[1:]:
            command = [sys.executable, __file__, "--devices", str(jax.device_count()), "--load", name, path, column]
            done = subprocess.run(command, check=True, input=shapes, stdout=subprocess.PIPE, text=True)
            found = json.loads(done.stdout)
            assert found["fingerprint"] == expected, f"{name} loaded other values"
            results[name, column].append(found["seconds"])
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        machine.sync(folder)


def report(results):
    def row(label, cells):
        print(f"| {label} | {' | '.join(cells)} |")

    def ratio(column):
        ours, *peers = (statistics.median(results[name, column]) for name in CONTENDERS)
        return f"**{min(peers) / ours:.2f}**"

    row("Seconds: median (range)", COLUMNS)
    row("---", ["---"] * len(COLUMNS))
    for name in CONTENDERS:
        runs = (results[name, column] for column in COLUMNS)
        row(name, (f"{statistics.median(one):.2f} ({min(one):.2f}-{max(one):.2f})" for one in runs))
    row("**best Orbax / tensorkeep**", map(ratio, COLUMNS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0, help="0 for a quick check that it runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--devices", type=int, default=1, help="CPU devices to shard over")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--load", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    # Only now, since a checkpointer starts JAX's devices.
    CONTENDERS.update({"Orbax": orbax(), "Orbax, uncompressed": orbax(use_compression=False)})
    if options.load:
        name, path, column = options.load
        load_here(name, Path(path), column)
        return
    state, results = weights(options.gigabytes), defaultdict(list)
    print(
        f"{size_of(state) / 1e9:.2f} GB in {len(state)} arrays on {options.devices} CPU devices; "
        f"{machine.describe()}, JAX {jax.__version__}, Orbax {ocp.__version__}\n"
    )
    with tempfile.TemporaryDirectory(dir=options.folder.resolve(), prefix="benchmark-") as folder:
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            one_round(state, Path(folder), random.Random(number).sample(list(CONTENDERS), len(CONTENDERS)), results)
    report(results)


if __name__ == "__main__":
    main()
