"""Runs code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parents[1]
MIB = 1 << 20


def command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(TESTS), **extra}


def python(code, *args, **variables):
    done = subprocess.run(
        command(code, *args), env=environment(**variables), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def _status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) << 10


def with_peak(function):
    """Call it, and return its result and how far it raised this process's resident memory at most."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    result = function()
    return result, _status("VmHWM") - before
