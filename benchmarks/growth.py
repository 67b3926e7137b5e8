"""Shows how time and memory grow from 10,000 tensors, or nodes, to 100,000. Each call runs in a fresh process."""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine
import numpy as np

import tensorkeep as tk

COUNTS = (10_000, 100_000)
STATES = {
    "tensors": lambda count: {f"layers.{n}.weight": np.full(16, n, np.float32) for n in range(count)},
    # A dict, a list, a text and a number for each record; the two keys are shared.
    "nodes": lambda count: [{"name": f"sample {n}", "scores": [n + 0.5]} for n in range(count // 4)],
}
VERBS = {
    "save": tk.save,
    "load": lambda state, path: tk.load(path),
    "restore": tk.restore,
    "verify": lambda state, path: tk.verify(path),
}


def measure_here(kind, count, verb, path):
    state = STATES[kind](int(count))
    gc.collect()
    machine.touch_memory(1 << 29)
    start = time.perf_counter()
    _, peak = machine.with_peak(lambda: VERBS[verb](state, path))
    print(json.dumps([time.perf_counter() - start, peak / 2**20]))


def measure(rounds, *job):
    command = [sys.executable, __file__, "--one", *map(str, job)]
    runs = [json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        measure_here(*options.one)
        return
    print(f"{machine.describe()}\n")
    print("| | Seconds at 10,000 | at 100,000 | ratio | MiB at 10,000 | at 100,000 | ratio |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory(dir=".", prefix="benchmark-") as folder:
        for kind in STATES:
            for verb in VERBS:
                few, many = (measure(options.rounds, kind, count, verb, Path(folder, str(count))) for count in COUNTS)
                times = f"{few[0]:.2f} | {many[0]:.2f} | {many[0] / few[0]:.1f}"
                print(f"| {kind}, {verb} | {times} | {few[1]:.0f} | {many[1]:.0f} | {many[1] / few[1]:.1f} |")


if __name__ == "__main__":
    main()
