"""Checkpoints of format version 1, which every later release must read. They are never written again."""

import collections
import datetime

import numpy as np
import pytest
import torch

import tensorkeep as tk

from support.classes import Config, Point
from support.compare import assert_same
from support.process import TESTS

GOLDEN = pytest.mark.parametrize("name", ["v1-file", "v1-folder"])


def plain_state():
    w, flat = torch.arange(12.0).reshape(3, 4), np.arange(10)
    return {
        "tensors": [w, w[1], w.bfloat16().T, torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse()],
        "arrays": [flat[:6], flat[4:], np.arange(3, dtype=">i4"), np.array(["é"]), np.float32(2), np.arange(1200.0)],
        "scalars": [None, True, 2**70, -0.0, 1j, "\ud800", b"\xff", datetime.date(2026, 12, 25)],
        "containers": [{(1, "a"): {2}}, collections.Counter("aab"), collections.deque([1], 3), Point(1, 2)],
        "blobs": ["x" * 17_000, [0.5] * 1024],
        "object": Config("c"),
    }


def run(names, moments=()):
    model = torch.nn.ParameterDict([(name, torch.zeros(2)) for name in names])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for name, value in moments:
        optimizer.state[model[name]]["momentum_buffer"] = torch.full((2,), value)
    return {"model": model, "opt": optimizer}


@GOLDEN
def test_it_loads_whole(name):
    assert_same(plain_state(), tk.load(TESTS / "golden" / name, subtree="plain", allow=[Config]))
    with tk.open(TESTS / "golden" / name) as checkpoint:
        assert checkpoint.metadata == {"note": "golden"}


@GOLDEN
def test_its_optimizer_follows_its_parameters(name):
    """It was saved from run("ab", [("a", 1.0), ("b", 2.0)])."""
    target = tk.restore(run("ba"), TESTS / "golden" / name, subtree="run", skip=["opt/param_groups"])
    assert [target["opt"].state[target["model"][key]]["momentum_buffer"][0] for key in "ab"] == [1, 2]
