"""Saves and loads transformer-shaped weights beside the peers, interleaved, and prints ratios from one run."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import machine
import torch
import xxhash
from contenders import CONTENDERS, OURS, RAW

COLUMNS = ("save", "cold load", "warm load")
WIDTH, VOCABULARY = 1280, 50257


def transformer(gigabytes):
    """GPT-2's layers in fp32, as many as make up the size."""
    layer = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.out": (WIDTH, WIDTH)}
    layer.update({"mlp.up": (4 * WIDTH, WIDTH), "mlp.down": (WIDTH, 4 * WIDTH)})
    torch.manual_seed(0)
    state = {"wte.weight": torch.randn(VOCABULARY, WIDTH), "wpe.weight": torch.randn(1024, WIDTH)}
    for number in range(round((gigabytes * 1e9 - size_of(state)) / (12 * WIDTH * WIDTH * 4))):
        for name, shape in layer.items():
            state[f"h.{number}.{name}.weight"] = torch.randn(shape)
            state[f"h.{number}.{name}.bias"] = torch.randn(shape[0])
    return state


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def fingerprint(state):
    return {name: xxhash.xxh3_64_hexdigest(tensor.detach().numpy()) for name, tensor in state.items()}


def timed(function, payload):
    machine.touch_memory(2 * payload)

    def run():
        start = time.perf_counter()
        return function(), time.perf_counter() - start

    (result, seconds), peak = machine.with_peak(run)
    return result, seconds, peak


def load_here(name, path, column, payload):
    """One load, in a process that has done none: a second would reuse the allocator's memory."""
    warm = column == "warm load"
    (machine.cache if warm else machine.evict)(path)
    share = machine.cached_share(path)
    if abs(share - warm) > 0.02:
        sys.exit(f"{share:.0%} of {path} is cached before a {column}; choose a --folder on a real disk")
    state, seconds, peak = timed(lambda: CONTENDERS[name].load(path), payload)
    print(json.dumps({"seconds": seconds, "peak": peak, "fingerprint": state and fingerprint(state)}))


def one_round(state, folder, order, results):
    payload, expected = size_of(state), fingerprint(state)
    for writer in order:
        path = folder / "checkpoint"
        _, seconds, peak = timed(lambda: CONTENDERS[writer].save(state, path), payload)  # noqa: B023
        results[writer, "save"].append((seconds, peak))
        for name in [name for name, contender in CONTENDERS.items() if writer in (name, contender.reads)]:
            for column in COLUMNS[1:]:
                command = [sys.executable, __file__, "--load", name, path, column, str(payload)]
                found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                assert name == RAW or found["fingerprint"] == expected, f"{name} loaded other values"
                results[name, column].append((found["seconds"], found["peak"] - payload))
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        machine.sync(folder)


def report(results):
    medians = {key: statistics.median(seconds for seconds, _ in runs) for key, runs in results.items()}

    def row(label, cell):
        print(f"| {label} | {' | '.join(map(cell, COLUMNS))} |")

    def seconds(name, column):
        runs = [seconds for seconds, _ in results.get((name, column), ())]
        return f"{medians[name, column]:.2f} ({min(runs):.2f}-{max(runs):.2f})" if runs else ""

    def best_peer(column):
        return min(value for (name, other), value in medians.items() if other == column and name not in (OURS, RAW))

    row("Seconds: median (range)", str)
    row("---", lambda column: "---")
    for name in CONTENDERS:
        row(name, lambda column, name=name: seconds(name, column))
    row("**best peer / tensorkeep**", lambda column: f"**{best_peer(column) / medians[OURS, column]:.2f}**")
    row("best peer / raw disk", lambda column: f"{best_peer(column) / medians[RAW, column]:.2f}")
    row(
        "tensorkeep's memory beyond the state", lambda c: f"{max(peak for _, peak in results[OURS, c]) / 2**20:.0f} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--load", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    if options.load:
        name, path, column, payload = options.load
        load_here(name, Path(path), column, int(payload))
        return
    state, results = transformer(options.gigabytes), defaultdict(list)
    print(f"{size_of(state) / 1e9:.2f} GB in {len(state)} tensors; {machine.describe()}, torch {torch.__version__}\n")
    writers = [name for name, contender in CONTENDERS.items() if contender.save]
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="benchmark-") as folder:
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            one_round(state, Path(folder), random.Random(number).sample(writers, len(writers)), results)
    report(results)


if __name__ == "__main__":
    main()
