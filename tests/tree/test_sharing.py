"""What is stored for tensors that share memory, and how they return."""

import numpy as np
import pytest
import torch

import tensorkeep as tk

from support.compare import round_trip, stock_entries


def data_size(path):
    return path.stat().st_size - 4096


def test_equal_tensors_never_become_tied(path):
    loaded = round_trip({"a": torch.ones(3), "b": torch.ones(3)}, path)
    assert loaded["a"].data_ptr() != loaded["b"].data_ptr()


def test_the_tensor_that_covers_a_span_is_the_entry_wherever_it_comes(path):
    w = torch.randn(4, 6)
    round_trip({"row": w[1], "t": w.T, "w": w, "bytes": w.view(torch.uint8)[:, 1:]}, path)
    assert list(stock_entries(path)) == ["w"]


def test_overlapping_views_are_one_span_under_a_reserved_name(path):
    flat = torch.arange(1000.0)
    round_trip({"a": flat[10:30], "b": flat[20:40]}, path)
    assert (list(stock_entries(path)), data_size(path)) == (["__tensorkeep__/span/a"], 30 * 4)


@pytest.mark.parametrize("axis", [0, 1])
def test_views_that_share_no_element_keep_their_own_entries(path, axis):
    parts = dict(zip("qkv", torch.randn(6, 9).chunk(3, axis), strict=True))
    round_trip(parts, path)
    assert {key: value.tolist() for key, value in stock_entries(path).items()} == {
        key: value.tolist() for key, value in parts.items()
    }


def test_tied_tensors_that_are_not_in_c_order_are_one_plain_entry(path):
    w = torch.randn(3, 5).T
    round_trip({"a": w, "b": w.detach()}, path)
    assert torch.equal(stock_entries(path)["a"], w)


def test_an_expanded_tensor_keeps_its_strides_and_a_large_one_stays_small(path):
    small = torch.arange(3.0).expand(4, 3)
    assert round_trip({"e": small}, path)["e"].stride() == (0, 1)
    assert torch.equal(stock_entries(path)["e"], small)
    tk.save(torch.arange(3.0).expand(10**9, 3), path)
    assert (data_size(path), tk.load(path)[-1].tolist()) == (12, [0, 1, 2])


def test_an_array_and_a_tensor_on_one_memory_still_share_it(path):
    array = np.arange(8.0)
    round_trip({"tensor": torch.from_numpy(array), "array": array, "back": array[::-2]}, path)


def test_views_of_different_widths_return_aligned(path):
    raw = torch.arange(64, dtype=torch.uint8)
    round_trip({"bytes": raw[1:20], "floats": raw[8:32].view(torch.float64)}, path)
    assert [tk.load(path, mmap=mmap)["floats"].data_ptr() % 8 for mmap in (False, True)] == [0, 0]


def test_a_cast_keeps_ties_and_views(path):
    w = torch.randn(4, 4)
    tk.save({"a": w, "b": w.detach(), "column": w[1:, 2], "bits": w.view(torch.int32)}, path)
    loaded = tk.load(path, dtype="bfloat16")
    assert torch.equal(loaded["column"], w[1:, 2].bfloat16())
    assert torch.equal(loaded["bits"], w.view(torch.int32))
    loaded["column"][0] = 9
    assert loaded["a"][1, 2] == loaded["b"][1, 2] == 9


def test_one_view_of_a_span_takes_only_its_own_memory(path):
    w = torch.randn(1000, 10)
    tk.save({"w": w, "row": w[500]}, path)
    assert tk.load(path, subtree="row").untyped_storage().nbytes() == 40
