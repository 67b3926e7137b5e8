"""Each type that loads without `allow`."""

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import pickle
import random
import struct
import types
import uuid
import zoneinfo

import numpy as np
import pytest

import tensorkeep as tk

from support.classes import Color, Frozen, Point
from support.compare import dumps, loads, round_trip, stock_entries
from support.process import python


def with_metadata():
    mapping = collections.OrderedDict(b=1, a=2)
    mapping._metadata = collections.OrderedDict({"": {"version": 2}})
    return mapping


def half_read():
    buffer = io.BytesIO(b"abcdef")
    buffer.seek(3)
    return buffer


def nested(depth):
    state = []
    for _ in range(depth - 1):
        state = [state]
    return state


VALUES = {
    "constants": [None, True, False, ..., NotImplemented, 1, 1.0, 0, 0.0, -0.0],
    "nan payload": struct.unpack("<d", b"\x01\x02\x03\x00\x00\x00\xf8\xff")[0],
    "huge ints": [2**53, 2**53 + 1, -(2**63), 2**64, 10**5000, -(7**100_000)],
    "surrogates": ["\ud800", "a\udfffb", "\ud83d\ude00", "\U0001f600", "\0"],
    "complex": complex(-0.0, float("inf")),
    "bytes": [b"", b"\0\xff", bytearray(b"x"), bytearray(b"x")],
    "nan keys": {float("nan"): 1, float("nan"): 2, np.float32("nan"): 3, np.float32("nan"): 4},
    "decimal nan keys": {decimal.Decimal("nan"): 1, decimal.Decimal("nan"): 2},
    "odd keys": {None: 1, (1, ("a", 2.5)): 2, frozenset({1}): 3, b"k": 4, True: 5},
    "ordered dict": with_metadata(),
    "defaultdict": [collections.defaultdict(kind, a=1) for kind in (list, int, dict, collections.Counter, None)],
    "counter": collections.Counter({3: 2, "x": -1}),
    "deque": [collections.deque([1, 2], 2), collections.deque()],
    "range and slice": [range(1, 10**30, 3), slice(None, -1, 2)],
    "buffer": half_read(),
    "namespaces": [argparse.Namespace(b=1, a=[2]), types.SimpleNamespace(x=None)],
    "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/x"), pathlib.PureWindowsPath("C:/x")],
    "times": [
        datetime.date(2024, 2, 29),
        datetime.time(1, 2, 3, 4, datetime.timezone.utc),
        datetime.datetime(2021, 11, 7, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
        datetime.timezone(datetime.timedelta(hours=-3), "west"),
    ],
    "numbers": [decimal.Decimal("1.10"), decimal.Decimal("-sNaN7"), fractions.Fraction(-1, 3), uuid.UUID(int=5)],
    "random": random.Random(3),
    "classes": [int, dict, np.float32],
    "named tuple": Point(1, np.ones(2)),
    "large text": ["x" * 100_000, "é\ud800😀" * 400_000, {"k" * 50_000: np.ones(1)}],
    "large bytes": [bytes(range(256)) * 300, bytearray(range(256)) * 300, io.BytesIO(b"z" * 70_000)],
    "long lists": [list(range(5000)), [0.5, float("nan"), -0.0] * 2000, (True, False) * 900, tuple(range(2000))],
    "long lists that are not of one kind": [[1, 1.0] * 900, [2**70] * 2000, [1, True] * 900],
}


@pytest.mark.parametrize("name", VALUES)
def test_it_returns_exactly(path, name):
    round_trip(VALUES[name], path)


def test_large_values_become_reserved_entries(path):
    tk.save({"text": "x" * 100_000, "losses": [0.5] * 5000}, path)
    assert sorted(stock_entries(path)) == ["__tensorkeep__/blob/losses", "__tensorkeep__/blob/text"]


def test_cycles_and_shared_containers_are_kept(path):
    shared, outer = {"n": 1}, ([], [])
    outer[0].append(outer)
    outer[1].append(outer)
    state = {"a": shared, "b": shared, "outer": outer}
    state["self"] = state
    round_trip(state, path)


def test_a_tree_may_be_a_thousand_levels_deep_and_no_more(path):
    tk.save(nested(1000), path)
    loaded, depth = tk.load(path), 1
    while loaded:
        loaded, depth = loaded[0], depth + 1
    assert depth == 1000
    with pytest.raises(tk.LimitError, match="1,000 levels"):
        tk.save(nested(1001), path)


def test_sharing_that_doubles_at_each_level_stays_small():
    state = ()
    for _ in range(200):
        state = (state, state)
    loaded = loads(dumps(state))
    assert loaded[0] is loaded[1]


def test_immutable_values_are_shared_by_value_and_not_by_identity():
    def make():
        return "".join(["a", "b" * 20_000]), (1.5, tuple(range(2000))), np.float32(2), pathlib.Path("x")

    once = make()
    assert dumps([once, once]) == dumps([make(), make()])


def test_the_bytes_of_a_set_do_not_depend_on_the_hash_seed():
    code = """
        import hashlib
        from support.classes import Color, Frozen
        from support.compare import dumps
        words = "the quick brown fox jumps over a lazy dog".split()
        state = [set(words), {(w, frozenset(w)) for w in words}, set(Color), set(map(Frozen, words))]
        print(hashlib.sha256(dumps(state)).hexdigest())
    """
    assert python(code, PYTHONHASHSEED="1") == python(code, PYTHONHASHSEED="2")
    assert loads(dumps({Color.RED, Frozen("a")}), allow=[Color, Frozen]) == {Color.RED, Frozen("a")}


def test_a_named_tuple_is_a_stand_in_unless_its_class_is_allowed():
    data = dumps(Point(1, 2))
    stand_in = loads(data)
    assert type(stand_in) is not Point
    assert (repr(stand_in), pickle.loads(pickle.dumps(stand_in))) == ("Point(x=1, y=2)", (1, 2))
    assert type(loads(data, allow=[Point])) is Point


def test_an_allowed_named_tuple_whose_fields_changed_keeps_the_saved_names():
    swapped = collections.namedtuple("Point", "y x", module=Point.__module__)
    assert loads(dumps(Point(x=1, y=2)), allow=[swapped]).x == 1
