"""Runs the command: in this process for speed, or in a fresh one as a user does."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from tensorkeep.cli import main

from support.process import environment


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def run(*words, code=None):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    ran = Ran(status, out.getvalue(), err.getvalue())
    assert "Traceback" not in ran.err, ran.err
    assert code in (None, status), ran
    return ran


def start(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **variables):
    command = [sys.executable, "-m", "tensorkeep", *map(str, words)]
    return subprocess.Popen(command, env=environment(**variables), stdout=stdout, stderr=stderr)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
