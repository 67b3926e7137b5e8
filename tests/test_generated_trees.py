"""Generated states come back the same by every road, and save to the same bytes again."""

import argparse
import collections
import io
import types

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors import safe_open

import tensorkeep as tk

from support.classes import Point
from support.compare import assert_same, bits, dumps, loads, round_trip
from support.streams import Pipe

TORCH_DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex128, torch.float8_e5m2]
texts = st.text(st.characters(codec=None, exclude_categories=()), max_size=4) | st.sampled_from(
    ["0", "a", "a/0", "", "__metadata__", "__tensorkeep__/manifest"]
)
atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    texts,
    st.binary(max_size=4),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
    st.fractions(),
    st.decimals(allow_nan=False),
    st.uuids(),
)
keys = st.recursive(atoms, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=3)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


@st.composite
def bases(draw):
    shape = draw(shapes)
    noise = np.random.default_rng(draw(st.integers(0, 9))).bytes
    if draw(st.booleans()):
        dtype = draw(st.sampled_from(TORCH_DTYPES))
        tensor = torch.empty(shape, dtype=dtype)
        tensor.reshape(-1).view(torch.uint8)[:] = torch.tensor(list(noise(tensor.nbytes)), dtype=torch.uint8)
        return tensor
    dtype = draw(arrays.scalar_dtypes() | arrays.byte_string_dtypes(max_len=5) | arrays.nested_dtypes(max_leaves=2))
    return np.ndarray(shape, dtype, bytearray(noise(int(np.prod(shape)) * dtype.itemsize)))


@st.composite
def views(draw, base):
    is_torch = isinstance(base, torch.Tensor)
    if draw(st.booleans()):
        steps = st.sampled_from([1, 2] if is_torch else [1, 2, -1])
        starts, stops = st.none() | st.integers(0, 2), st.none() | st.integers(1, 4)
        base = base[(*(slice(draw(starts), draw(stops), draw(steps)) for _ in base.shape), ...)]
    if draw(st.booleans()):
        order = draw(st.permutations(range(base.ndim)))
        base = base.permute(order) if is_torch else base.transpose(order)
    if is_torch and draw(st.integers(0, 4)) == 0:
        base = base.expand(2, *base.shape)
    return base


def containers(inner):
    items, names = st.lists(inner, max_size=4), st.dictionaries(st.sampled_from("abc"), inner)
    pairs = st.dictionaries(keys, inner, max_size=4)
    return st.one_of(
        items,
        pairs,
        items.map(tuple),
        items.map(lambda found: collections.deque(found, 5)),
        pairs.map(collections.OrderedDict),
        pairs.map(lambda found: collections.defaultdict(list, found)),
        names.map(lambda found: argparse.Namespace(**found)),
        names.map(lambda found: types.SimpleNamespace(**found)),
        st.builds(Point, inner, inner),
        inner.map(lambda shared: [shared, shared]),
    )


@st.composite
def states(draw):
    pool = [draw(views(base)) for base in draw(st.lists(bases(), min_size=1, max_size=3)) for _ in range(3)]
    others = st.sets(keys, max_size=3) | st.binary().map(bytearray) | st.binary().map(io.BytesIO)
    tree = draw(st.recursive(st.sampled_from(pool) | atoms | others, containers, max_leaves=10))
    state = [tree, *draw(st.lists(st.sampled_from(pool), max_size=5))]
    if draw(st.booleans()):
        state.append((state,))
    return state


@given(state=states())
def test_a_generated_state_returns_exactly_by_every_road(tmp_path, state):
    file, folder = tmp_path / "file", tmp_path / "folder"
    round_trip(state, file)
    assert_same(state, tk.load(file, mmap=True))
    assert_same(state, tk.load(Pipe(file.read_bytes())))
    tk.save(state, folder, max_file_size=1)
    assert_same(state, tk.load(folder))
    for part in folder.iterdir():
        safe_open(part, "pt").keys()


@given(data=st.data())
def test_restore_fills_any_strided_target_with_the_saved_bits(data):
    saved, base = {}, data.draw(bases())
    for key in "ab":
        saved[key] = data.draw(views(base))
    target = {
        key: torch.empty((*one.shape[::-1], 2), dtype=one.dtype)[..., 0].permute(tuple(range(one.ndim))[::-1])
        if isinstance(one, torch.Tensor)
        else np.zeros(one.shape, one.dtype, order="F")
        for key, one in saved.items()
    }
    before = dict(target)
    tk.restore(target, io.BytesIO(dumps(saved)))
    for key, one in saved.items():
        assert target[key] is before[key]
        assert bits(target[key]) == bits(one)


@given(data=st.data())
def test_one_view_loads_alone_with_its_values(data):
    base = data.draw(bases())
    state = {key: data.draw(views(base)) for key in "abc"}
    assert bits(loads(dumps(state), only=["b"])["b"]) == bits(state["b"])
