import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import safe_open

import tensorkeep as tk

from support.compare import assert_same, stock_entries

STATE = {"a": torch.randn(3, 4), "b": torch.ones(0), "c": torch.arange(5).bfloat16()}


def test_a_stock_file_loads_slices_and_restores(path):
    safetensors.torch.save_file(STATE, path, {"format": "pt", "note": "x"})
    assert_same(STATE, dict(sorted(tk.load(path).items())))
    assert_same(STATE, tk.restore({key: torch.zeros_like(value) for key, value in STATE.items()}, path))
    with tk.open(path) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata["note"]) == ("safetensors", "x")
        assert torch.equal(checkpoint.tensors["a"][1:, 2], STATE["a"][1:, 2])
    with pytest.warns(tk.TensorkeepWarning, match="no checksums"):
        tk.verify(path)
    with pytest.raises(tk.FormatError, match="plain safetensors"):
        tk.load(path, format="tensorkeep")


def test_a_file_that_numpy_wrote_returns_as_numpy(path):
    safetensors.numpy.save_file({"a": np.ones(2)}, path, {"format": "np"})
    assert_same({"a": np.ones(2)}, tk.load(path))


def test_a_file_of_ours_that_another_tool_rewrote_looks_damaged_and_says_how_to_read_it(path, tmp_path):
    tk.save(STATE, path)
    rewritten = tmp_path / "rewritten"
    safetensors.torch.save_file({"a": stock_entries(path)["a"] * 2}, rewritten, safe_open(path, "pt").metadata())
    with pytest.raises(tk.CorruptError, match='format="safetensors"'):
        tk.load(rewritten)
    assert_same({"a": STATE["a"] * 2}, tk.load(rewritten, format="safetensors"))


def test_a_stock_file_cut_at_any_length_is_refused(path):
    whole = safetensors.torch.save(STATE)
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises((tk.CorruptError, tk.FormatError)):
            tk.load(path)
