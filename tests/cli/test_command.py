"""How the command behaves towards a shell, a pipe and a terminal."""

import os
import pty
import re
import shlex
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch

import tensorkeep as tk

from support import classes, fuzz_command, pickled
from support.command import run, start
from support.process import TESTS, python

NASTY = "[bold red]x[/] \x1b[2J\x07\r\n\u202e\ud800 é 日本"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "COMMAND"),
        ("nonsense", "invalid choice"),
        ("inspect missing", "missing: No such file"),
        ("inspect .", "not a checkpoint"),
        ("verify text", "text: "),
        ("inspect ok --subtree v", "--subtree 'v' matches nothing"),
        ("inspect ok --only dtype=,", "--only 'dtype=,' matches nothing"),
        ("inspect ok --depth 0", "at least 1"),
        ("diff ok missing", "missing: No such file"),
        ("diff ok ok --atol -1", "tolerance"),
        ("diff ok ok --rtol nan", "tolerance"),
        ("convert ok no/where", "no/where: No such file"),
        ("convert ok . --to torch", "folder"),
        ("convert ok text --to safetensors --max-file-size 1GB", "this is a file"),
        ("convert ok out --dtype int8", "--dtype casts floats"),
        ("convert ok out --dtype what", "not a dtype"),
        ("convert ok out --max-file-size lots", "--max-file-size must be"),
        ("convert ok out --max-file-size 1GB --to npz", "one file"),
        ("convert ok out --compress --to torch", "compressed"),
        ("convert ok out --rename w", "OLD=NEW"),
        ("convert ok out --rename w=a --rename w=b", "two new names"),
        ("convert ok out --rename w=x", "--rename sends both"),
        ("convert ok /dev/full --to torch", "No space left"),
    ],
)
def test_a_mistake_is_a_message_and_exit_code_2(tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    tk.save({"w": np.ones(2), "x": np.ones(2)}, "ok")
    (tmp_path / "text").write_text("not a checkpoint at all")
    ran = run(*words.split(), code=2)
    assert said in ran.err and not ran.out
    assert sorted(os.listdir()) == ["ok", "text"]


def test_with_json_an_error_is_json_too(path):
    assert run("verify", path, "--json", code=2).json["error"] == "FileNotFoundError"


def test_no_framework_and_no_class_is_imported(tmp_path):
    state = [pickled.tensors(), pickled.unusual_tensors(), pickled.generators(), classes.Config("a", torch.ones(1))]
    torch.save(state, tmp_path / "a")
    code = """
        import os, sys
        from tensorkeep.cli import main
        os.chdir(sys.argv[1])
        assert main(["inspect", "a"]) == 0 and not {"rich", "ml_dtypes"} & set(sys.modules)
        assert main("convert a b --dtype bfloat16".split()) == 0
        for words in ("convert a b", "convert b c --to torch", "diff a c", "verify b --finite"):
            assert main(words.split()) == 0, words
        assert main("convert a d --to safetensors --subtree 0/views".split()) == 0
        assert not {"torch", "jax", "support"} & set(sys.modules)
    """
    python(code, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_from_files_stay_text(tmp_path, encoding):
    a, b = tmp_path / os.fsdecode(b"a\x1b[2J\xff"), tmp_path / "b"
    tk.save({NASTY: np.array([np.nan]), "v": NASTY}, a, metadata={NASTY[:-6]: NASTY[:-6]})
    tk.save({}, b)
    jobs = (["inspect", a], ["verify", a, "--finite"], ["diff", a, b], ["convert", a, b, "--to", "npz"])
    for process in [start(*words, PYTHONIOENCODING=encoding) for words in jobs]:
        text = b"".join(process.communicate()).decode(encoding)
        assert "[bold red]x[/] \\x1b[2J\\x07\\r\\n\\u202e\\ud800" in text and "Traceback" not in text
        assert text.replace("\n", "").isprintable() and ("日本" in text) == (encoding == "utf-8")
    assert run("inspect", a, "--json").json["values"][0]["path"] == "v"


def test_bars_and_colours_are_for_a_terminal_only(path):
    tk.save({"w": np.ones(1000)}, path)
    assert start("verify", path, FORCE_COLOR="1").communicate() == (
        f"{path}: OK (tensorkeep, 1 tensor, 7.8 KiB)\n".encode(),
        b"",
    )
    ours, theirs = pty.openpty()
    process = start("verify", path, stdout=theirs, stderr=theirs, TERM="xterm", NO_COLOR="")
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, suppress(OSError):
        while data := screen.read(4096):
            shown += data
    assert process.wait() == 0 and b"verifying" in shown and b"\x1b[32mOK" in shown


def test_a_closed_pipe_ends_it_quietly(path):
    tk.save({"w": np.ones(1)}, path)
    reader, writer = os.pipe()
    os.close(reader)
    process = start("inspect", path, stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 141)


def test_ctrl_c_ends_it_quietly(tmp_path):
    os.mkfifo(tmp_path / "in")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored signal would stay ignored
    process = start("convert", tmp_path / "in", tmp_path / "out")
    signal.signal(signal.SIGINT, before)
    with open(tmp_path / "in", "wb"):  # which returns once the command is reading
        process.send_signal(signal.SIGINT)
    assert (process.communicate(), process.returncode) == ((b"", b""), 130)
    assert os.listdir(tmp_path) == ["in"]


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    page = (TESTS.parent / "docs/command.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    sessions = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL)).split("$ tensorkeep ")[1:]
    assert len(sessions) > 5
    for session in sessions:
        words, _, shown = session.partition("\n")
        ran = run(*shlex.split(words))
        assert ran.err + ran.out == shown


def test_mutated_files_give_a_result_or_one_of_our_errors():
    outcomes = fuzz_command.run(cases=400, seed=0)
    assert min(outcomes["done"], outcomes["CorruptError"]) > 40
