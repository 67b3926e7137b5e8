"""Exports transformers from torch.save files to ONNX, beside torch.onnx.export. Each export is a fresh process."""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import machine
import torch
from torch import nn

OURS, STOCK = "tensorkeep", "torch.onnx.export"
HEADS, WORDS_PER_WIDTH = 16, 32_000 / 2048
# The graph grows with the depth and not with the width, so four times the size is measured both ways.
MODELS = {"base": (1, 1), "wide": (1, 2), "deep": (4, 1)}
SHAPES = ({0: "batch", 1: "length"},)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm_1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm_2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norm_1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm_2(x))))


def transformer(layers, width, vocabulary):
    with torch.device("meta"):
        return nn.Sequential(nn.Embedding(vocabulary, width), *(Block(width) for _ in range(layers))).eval()


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def save_here(path, *sizes):
    state = transformer(*sizes).state_dict()
    torch.save({name: torch.empty(meta.shape).uniform_(-0.02, 0.02) for name, meta in state.items()}, path)


def export_here(contender, path, *sizes):
    """From the file to a durable model. The peak is that of the whole process, imports included."""
    import onnx
    import onnxscript  # noqa: F401

    from tensorkeep.integrations.onnx import export

    model, args, folder = transformer(*sizes), (torch.zeros(2, 8, dtype=torch.long),), path.with_suffix("")
    folder.mkdir()
    start = time.perf_counter()
    if contender == OURS:
        export(model, args, folder / "model.onnx", weights=path, dynamic_shapes=SHAPES)
    else:
        model.load_state_dict(torch.load(path), assign=True)
        torch.onnx.export(model, args, folder / "model.onnx", dynamic_shapes=SHAPES, verbose=False)
        machine.sync(folder)
    seconds, peak = time.perf_counter() - start, machine._status("VmHWM")
    onnx.checker.check_model(folder / "model.onnx")
    assert sum(file.stat().st_size for file in folder.iterdir()) >= size_of(model)
    shutil.rmtree(folder)
    print(json.dumps([seconds, peak]))


def in_new_process(*job):
    done = subprocess.run([sys.executable, __file__, "--one", *map(str, job)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job[0]} ended with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def measure(path, sizes, rounds):
    size, runs = size_of(transformer(*sizes)), {OURS: [], STOCK: []}
    in_new_process("save", path, *sizes)
    machine.sync(path)
    for _ in range(rounds):
        for contender, results in runs.items():
            machine.evict(path)
            machine.touch_memory(min(2 * size, 12 << 30))
            results.append(json.loads(in_new_process(contender, path, *sizes).splitlines()[-1]))
    path.unlink()
    return size, {name: [statistics.median(column) for column in zip(*r, strict=True)] for name, r in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.7, help="of the base model")
    parser.add_argument("--layers", type=int, default=12, help="of the base model")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure, with 8 sizes free")
    parser.add_argument("--one", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        job, path, *sizes = options.one
        (save_here if job == "save" else partial(export_here, job))(Path(path), *map(int, sizes))
        return
    ideal = math.sqrt(options.gigabytes * 1e9 / 4 / (12 * options.layers + WORDS_PER_WIDTH))
    width = 64 * max(1, round(ideal / 64))
    print(f"{machine.describe()}, torch {torch.__version__}\n")
    print(f"| Model | GB | {OURS}: seconds | peak MiB | against the first | {STOCK}: seconds | peak MiB |")
    print("| --- " * 7 + "|")
    base = None
    with tempfile.TemporaryDirectory(dir=options.folder, prefix="benchmark-") as folder:
        for name in options.models:
            deeper, wider = MODELS[name]
            sizes = (deeper * options.layers, wider * width, int(deeper * wider * width * WORDS_PER_WIDTH))
            size, results = measure(Path(folder, "weights.pt"), sizes, options.rounds)
            base = base or results[OURS][1]
            ours, stock = (f"{seconds:.1f} | {peak / 2**20:,.0f}" for seconds, peak in results.values())
            print(f"| {name} | {size / 1e9:.1f} | {ours} | {results[OURS][1] / base:.2f} | {stock} |", flush=True)


if __name__ == "__main__":
    main()
