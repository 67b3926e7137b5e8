"""States that other libraries' users reported as changed or refused."""

import argparse
import collections
import datetime
import importlib
import io
import random
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorkeep as tk

from support import classes
from support.compare import assert_same, dumps, loads, round_trip, stock_entries
from support.training import linears, with_adam


def test_a_training_state_returns_with_its_values_and_types(path):
    live = with_adam(linears("a"), steps=2)
    rest = {"step": 7, "time": datetime.timedelta(1, 2, 3), "pair": (1, "x"), "array": np.arange(3), "empty": {}}
    tk.save({**live, **rest}, path)
    assert_same({"model": live["model"].state_dict(), "opt": live["opt"].state_dict(), **rest}, tk.load(path))


def test_random_states_load_without_allow_and_give_the_same_draws(path):
    def draw():
        return random.random(), np.random.rand(), np.random.randn(), torch.rand(1).item()

    args = argparse.Namespace(lr=0.1)
    tk.save([random.getstate(), np.random.get_state(), torch.get_rng_state(), args], path)
    expected = draw()
    python, numpy, torch_state, loaded_args = tk.load(path)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch_state)
    assert (draw(), loaded_args) == (expected, args)


def test_ties_and_views_are_stored_once_and_still_share_memory(path):
    w = torch.randn(256, 256)
    loaded = round_trip({"emb": w, "head": w, "row": w[:2]}, path)
    assert path.stat().st_size == 4096 + w.nbytes
    assert list(stock_entries(path)) == ["emb"]
    loaded["row"][1, 0] = 42
    assert loaded["emb"][1, 0] == loaded["head"][1, 0] == 42


def test_a_small_view_of_a_large_tensor_makes_a_small_file(path):
    tk.save({"v": torch.zeros(10**8)[:10]}, path)
    assert path.stat().st_size == 4096 + 40


def test_a_fortran_array_is_right_for_us_and_for_the_stock_reader(path):
    array = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    assert round_trip({"a": array}, path)["a"].flags.f_contiguous
    assert stock_entries(path, "np")["a"].tolist() == array.tolist()


@pytest.mark.parametrize("shape", [(4, 3, 5, 5), (4, 3, 1, 1), (4, 1, 5, 5)])
def test_a_channels_last_weight_keeps_its_strides(path, shape):
    weight = torch.randn(shape).to(memory_format=torch.channels_last)
    assert round_trip({"w": weight}, path)["w"].stride() == weight.stride()
    assert torch.equal(stock_entries(path)["w"], weight)


def test_a_schedulers_counter_keeps_its_keys_and_saves_to_the_same_bytes():
    scheduler = torch.optim.lr_scheduler.MultiStepLR(with_adam(linears("a"))["opt"], [30, 80, 80])
    first = dumps(scheduler)
    loaded = loads(first)
    assert_same(collections.Counter({30: 1, 80: 2}), loaded["milestones"])
    assert dumps(loaded) == first


def test_int_keys_empty_shapes_and_empty_containers_are_kept(path):
    empty = collections.namedtuple("EmptyState", "")()
    round_trip({"layers": {0: np.ones(2)}, "none": np.zeros((0, 8)), "scalar": np.array(1.5), "e": ((), empty)}, path)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_numpys_extra_dtypes_keep_dtype_and_bits(path, dtype):
    round_trip({"a": np.arange(-3, 5).astype(dtype), "scalar": dtype(2)}, path)


def test_an_object_whose_module_is_gone_still_gives_up_its_fields(path, tmp_path, monkeypatch):
    source = tmp_path / "short_lived.py"
    source.write_text("class Model:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("short_lived").Model()
    model.weight, model.name = torch.arange(3.0), "tiny"
    tk.save({"model": model}, path)
    source.unlink()
    del sys.modules["short_lived"]

    with pytest.warns(tk.TensorkeepWarning, match=r"allow=\['short_lived.Model'\]"):
        loaded = tk.load(path)["model"]
    assert_same(vars(model), loaded.state)
    with pytest.raises(tk.UnsupportedError, match=r"'short_lived.Model' is allowed, but cannot be imported"):
        tk.load(path, trust=True)


def test_a_wrapper_subclass_keeps_its_inner_tensors_and_is_rebuilt_when_allowed(path):
    weight = classes.Quantized(torch.tensor([[1, -2]], dtype=torch.int8), torch.tensor(0.5))
    tk.save({"w": weight}, path)
    with pytest.warns(tk.TensorkeepWarning, match="Quantized"):
        assert_same(vars(weight), tk.load(path)["w"].state)
    rebuilt = tk.load(path, allow=[classes.Quantized])["w"]
    assert type(rebuilt) is classes.Quantized
    assert (rebuilt + 0).tolist() == [[0.5, -1.0]]


def test_a_pending_conjugation_or_negation_is_saved_as_its_logical_value(path):
    base = torch.tensor([1 + 2j, 3 - 4j])
    tk.save({"base": base, "conj": base.conj(), "neg": base.conj().imag}, path)
    for found in (tk.load(path), stock_entries(path)):
        assert [found[key].tolist() for key in ("base", "conj", "neg")] == [[1 + 2j, 3 - 4j], [1 - 2j, 3 + 4j], [-2, 4]]


def test_keys_that_spell_one_path_both_survive(path):
    round_trip({"a/b": torch.ones(1), "a": {"b": torch.zeros(2)}, 0: np.ones(3), "0": np.ones(4)}, path)
    with tk.open(path) as checkpoint:
        assert list(checkpoint.tensors)[::2] == ["a/b", "0"]
        assert set(checkpoint.tensors) == set(stock_entries(path))
    assert len(stock_entries(path)) == 4


@pytest.mark.parametrize("extra", [io.BytesIO(b"scales"), None, torch.empty(0, dtype=torch.uint8)], ids=type)
def test_extra_state_keeps_its_type_and_content(path, extra):
    tk.save(classes.WithExtraState(extra), path)
    assert_same(extra, tk.load(path)["_extra_state"])
    assert_same(extra, tk.restore(classes.WithExtraState(torch.ones(5, dtype=torch.uint8)), path).extra)
