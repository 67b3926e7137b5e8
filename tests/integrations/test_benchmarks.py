"""The benchmarks of the integrations run, at a size that says nothing about speed."""

import subprocess
import sys

import pytest

from support.process import TESTS, environment


@pytest.mark.parametrize(
    ("script", "words", "rows"),
    [
        ("dropin.py", [], ["tk.save, tk.load", "under the patch", "**patched / plain**"]),
        ("onnx_export.py", ["--layers=1", "--models", "base"], ["base"]),
    ],
    ids=["dropin", "onnx"],
)
def test_it_prints_a_table_and_leaves_nothing(tmp_path, script, words, rows):
    command = [sys.executable, TESTS.parent / "benchmarks" / script, "--gigabytes=0.001", "--rounds=1", *words]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    table = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    assert [cells[0] for cells in table[1:]] == ["---", *rows]
    assert len(set(map(len, table))) == 1
    assert not list(tmp_path.iterdir())
