"""Files that lie are refused in little time and memory, with one of our errors."""

import gc
import io
import itertools
import time

import numpy as np
import pytest
import torch
import xxhash
from machine import with_peak

import tensorkeep as tk

from support import fuzz
from support.compare import dumps, loads
from support.forge import Parts, with_nodes
from support.hostile import CASES, composite, doubling
from support.process import MIB
from support.streams import Pipe


def assert_refused_cheaply(verb):
    def attempt():
        with pytest.raises(tk.TensorkeepError) as caught:
            verb()
        return str(caught.value)

    # A bound on the work that a file can cause, in this process's own time, so that a busy machine does not count.
    gc.collect()
    start = time.process_time()
    message, peak = with_peak(attempt)
    assert time.process_time() - start < 1
    assert peak < 200 * MIB
    assert len(message) < 2000


@pytest.mark.parametrize("name", CASES)
def test_a_hostile_file_is_refused(path, name):
    path.write_bytes(data := CASES[name]())
    assert_refused_cheaply(lambda: tk.load(path))
    assert_refused_cheaply(lambda: tk.load(Pipe(data)))


@pytest.mark.parametrize(
    "verb",
    [
        lambda file: tk.load(file, only=["*"]),
        lambda file: tk.load(file, rename={"0": "a"}),
        lambda file: tk.load(file, subtree="nothing"),
        lambda file: tk.open(file).tensors,
        lambda file: tk.restore({}, file),
    ],
    ids=["only", "rename", "subtree", "tensors", "restore"],
)
def test_paths_that_blow_up_when_listed_are_refused(verb):
    data = with_nodes([*doubling("list", "items"), composite("dict", keys=[0], values=[60])])
    assert_refused_cheaply(lambda: verb(io.BytesIO(data)))


def test_a_list_that_holds_itself_many_times_takes_linear_time():
    data, start = with_nodes([composite("list", items=[0] * 20_000)]), time.process_time()
    assert len(loads(data, only=["7"])) == 20_000
    assert time.process_time() - start < 2


def test_a_view_that_overlaps_itself_is_not_read_element_by_element():
    parts = Parts.of(dumps(torch.zeros(86_017, dtype=torch.uint8)))
    parts.node("tensor")[3] = ["uint8", [2] * 21, [-4096] + [4096] * 20, 4096]
    parts.description["chunk_size"] = 4096
    chunks = (parts.data[at : at + 4096] for at in range(0, len(parts.data), 4096))
    parts.metadata["tensorkeep.chunks"] = "".join(map(xxhash.xxh3_128_hexdigest, chunks))
    start = time.process_time()
    assert loads(parts.file()).numel() == 1 << 21
    assert time.process_time() - start < 1


def test_an_opaque_prints_without_its_parts():
    with pytest.warns(tk.TensorkeepWarning):
        loaded = loads(with_nodes([*doubling("list", "items"), composite("call", [60], name="a:\x1b[2J")]))
    assert repr(loaded) == r"<Opaque 'a.\x1b[2J'>"


def test_sparse_indices_outside_their_tensor_are_refused():
    parts = Parts.of(dumps(torch.sparse_coo_tensor([[76]], [1.0], (77,), check_invariants=True)))
    parts.manifest["nodes"][parts.manifest["nodes"].index(77)] = 2
    assert_refused_cheaply(lambda: loads(parts.file()))


def test_expanded_sparse_indices_are_refused_and_expanded_values_are_not():
    one, count = torch.zeros(1, 1, dtype=torch.int64), 1 << 30
    with pytest.raises(tk.LimitError):
        dumps(
            torch.sparse_coo_tensor(
                one.expand(1, count), torch.ones(1).expand(count), check_invariants=False, size=(1,)
            )
        )
    wide = torch.sparse_coo_tensor(one, torch.ones(1).expand(1, count), (1, count), check_invariants=True)
    assert loads(dumps(wide)).shape == (1, count)


def test_a_save_refuses_what_a_load_would():
    key = ()
    for _ in range(25):
        key = (key, key)
    with pytest.raises(tk.LimitError, match="shared so often"):
        dumps({key: np.ones(1)})
    with pytest.raises(tk.LimitError, match="same hash"):
        dumps(set(itertools.product((-1, -2), repeat=10)))


def test_mutated_files_load_or_raise_one_of_our_errors():
    outcomes = fuzz.run(cases=5000, seed=0)
    assert min(outcomes["loaded"], outcomes["CorruptError"], outcomes["FormatError"]) > 50
