import argparse
import warnings

import numpy as np
import pytest
import torch

import tensorkeep as tk

from support.compare import dumps, loads


def warnings_of(root, states):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, state in states:
            with tk.Series(root, keep_last=1) as run:  # nothing but the folder links one step to the next
                (run.save if step % 2 else run.save_async)(step, state)
    return [str(warning.message).removeprefix(f"{root}: ") for warning in caught]


def test_ten_rounds_of_load_and_save_give_the_same_bytes():
    config = {"['dp', 'fsdp']": ("a", ["b"]), ("x", 1): argparse.Namespace(axes=[1, -1]), 0: {"0": None}}
    data = first = dumps({"config": config, "w": torch.ones(2, 3).T, "n": np.float32(2)})
    for _ in range(10):
        data = dumps(loads(data))
    assert data == first


def test_a_key_that_is_encoded_again_on_each_resume_is_named_once(root):
    def rounds(key="('dp', 'fsdp')"):
        for step in range(8):
            yield step, {"model": {"w": np.ones(9000)}, "train": {"config": {key: 1, "name": "x" * 3000}}}
            key = str(list(key))

    (message,) = warnings_of(root, rounds())
    assert message.startswith("'train/config' keeps multiplying: it took 3,")
    assert len(message) < 250


def test_a_value_that_doubles_is_named_with_its_sizes(root):
    (message,) = warnings_of(root, ((100 * n, {"a": {"log": [0.5] * (1024 << n)}, "b": 1}) for n in range(8)))
    assert "'a/log' keeps multiplying: it took 8,200, 16,392, 32,776, 65,544 bytes at steps 0, 100, 200, 300" in message


@pytest.mark.parametrize(
    "states",
    [
        [(step, {"log": [f"line {n}" * 50 for n in range(100 * step)]}) for step in range(9)],
        [(1 << n, {"log": [0.5] * (1000 << n)}) for n in range(9)],
        [(step, {"log": "x" * 5000 * step**2}) for step in range(9)],
        [(step, {"note": "x" * (10**6 if step > 4 else 10)}) for step in range(9)],
        [(step, {"buffer": np.ones(1000 << step)}) for step in range(9)],
    ],
    ids=["steady", "saved ever more rarely", "quadratic", "one jump", "a tensor"],
)
def test_other_growth_gets_no_warning(root, states):
    assert warnings_of(root, states) == []
