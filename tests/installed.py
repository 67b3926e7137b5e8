"""`make wheel` runs this where only the wheel is installed: tensorkeep must work there, with no framework."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensorkeep as tk

TESTS, PACKAGE = Path(__file__).parent, Path(tk.__file__).parent


def files(package):
    return {file.relative_to(package) for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc"}


def command(*words):
    return subprocess.check_output([Path(sys.executable).with_name("tensorkeep"), *words], text=True)


assert PACKAGE.is_relative_to(sys.prefix)
assert files(PACKAGE) == files(TESTS.parent / "src" / "tensorkeep")
assert not any(map(importlib.util.find_spec, ["torch", "jax", "safetensors", "obstore"]))

with tempfile.TemporaryDirectory() as folder:
    path, archive, weights = Path(folder, "run.tk"), Path(folder, "run.npz"), np.arange(5000.0)
    tk.save({"weights": weights, "step": 7}, path, compress=True)
    assert tk.load(path)["step"] == 7
    assert np.array_equal(tk.restore(np.zeros(5000), path, subtree="weights"), weights)
    assert "float64 [5000]" in command("inspect", path)
    command("convert", path, archive, "--to", "npz", "--tensors-only")
    assert np.array_equal(tk.load(archive)["weights"], weights)

from_jax = tk.load(TESTS / "golden" / "v1-jax", framework="numpy")["layer"]["kernel"]
assert (from_jax.dtype.name, from_jax.tolist()) == ("bfloat16", [[0, 1, 2], [3, 4, 5]])
assert tk.load(TESTS / "golden" / "v1-ranks", framework="numpy")["grid"][4, 6] == 34
print(f"{command('--version').strip()} works from its wheel.")
