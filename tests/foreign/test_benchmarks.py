"""The benchmarks of other libraries' files run at a tiny size. Their figures are not looked at."""

import json
import subprocess
import sys
from types import SimpleNamespace

import foreign
import inspecting
import speed
from contenders import CONTENDERS


def table(module, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--gigabytes", "0.004", "--rounds", "1", "--folder", str(folder)])
    module.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(set(map(len, rows))) == 1 and not list(folder.iterdir())
    return rows[2:]


def test_loading(tmp_path, monkeypatch, capsys):
    def load_here(command, **_):  # a fresh process for each load would take minutes
        state, seconds, _ = speed.timed(lambda: CONTENDERS[command[3]].load(command[4]), int(command[6]))
        return SimpleNamespace(stdout=json.dumps({"seconds": seconds, "fingerprint": speed.fingerprint(state)}))

    monkeypatch.setattr(foreign, "subprocess", SimpleNamespace(run=load_here, PIPE=subprocess.PIPE))
    rows = table(foreign, tmp_path, monkeypatch, capsys)
    assert {"**torch.save / tensorkeep**", "**safetensors / tensorkeep**"} <= {row[1] for row in rows}


def test_inspecting(tmp_path, monkeypatch, capsys):
    assert [row[0] for row in table(inspecting, tmp_path, monkeypatch, capsys)] == [
        "tensorkeep",
        "torch",
        "safetensors",
    ]
