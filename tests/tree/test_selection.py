"""`subtree=`, `only=` and `rename=`."""

import collections
import io

import numpy as np
import pytest

import tensorkeep as tk

from support.classes import Config, Point
from support.compare import assert_same, dumps, loads
from support.streams import Counting

MODEL = collections.OrderedDict({"fc.weight": 1, "fc.bias": 2, "out.bias": 3})
DATA = dumps({"model": MODEL, "opt": {"state": {0: {"m": 4}, 1: {"m": 5}}}, "list": [6, 7, 8], "p": Point(9, 10)})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"subtree": "model"}, MODEL),
        ({"subtree": "opt/state/1/"}, {"m": 5}),
        ({"subtree": "p/y"}, 10),
        ({"only": ["*.bias"]}, {"model": collections.OrderedDict({"fc.bias": 2, "out.bias": 3})}),
        ({"only": "opt/*/1/m"}, {"opt": {"state": {1: {"m": 5}}}}),
        ({"only": ["list/1", "p/x"]}, {"list": [None, 7, None], "p": Point(9, None)}),
        ({"only": ["model"]}, {"model": MODEL}),
        ({"subtree": "model", "only": ["out.*"]}, collections.OrderedDict({"out.bias": 3})),
        ({"subtree": "model", "only": ["model/out.*"]}, collections.OrderedDict({"out.bias": 3})),
        (
            {"subtree": "model", "rename": {"fc.": "body.", "fc.b": "B"}},
            collections.OrderedDict({"body.weight": 1, "Bias": 2, "out.bias": 3}),
        ),
        ({"only": ["opt"], "rename": {"opt/": "adam/"}}, {"adam": {"state": {0: {"m": 4}, 1: {"m": 5}}}}),
        ({"only": ["model"], "rename": {"model/": ""}}, MODEL),
        ({"subtree": "model", "rename": {"": "a/b/"}}, {"a": {"b": MODEL}}),
        ({"subtree": "opt", "rename": {"state/0": "state/7"}}, {"state": {7: {"m": 4}, 1: {"m": 5}}}),
        ({"subtree": "list", "rename": {"0": "2", "2": "0"}}, [8, 7, 6]),
        ({"rename": lambda path: path if path.startswith("list") else None}, {"list": [6, 7, 8]}),
    ],
)
def test_a_selection_gives_its_part_with_true_keys_and_types(options, expected):
    assert_same(expected, loads(DATA, **options))


@pytest.mark.parametrize("options", [{"subtree": "modle"}, {"only": ["modle/*"]}, {"only": ["list/*", "modle"]}])
def test_matching_nothing_lists_near_names(options):
    with pytest.raises(tk.MismatchError, match=r"modle.* matches nothing.*'model'"):
        loads(DATA, **options)


def test_an_ambiguous_subtree_is_refused():
    with pytest.raises(tk.MismatchError, match="ambiguous"):
        loads(dumps({"a/b": 1, "a": {"b": 2}}), subtree="a/b")


@pytest.mark.parametrize("rename", [{"model/out.": "model/fc."}, {"list/0": "model"}, lambda path: "same"])
def test_a_rename_that_collides_is_refused(rename):
    with pytest.raises(tk.MismatchError, match="rename= sends"):
        loads(DATA, rename=rename)


def test_a_key_with_slashes_stays_one_key_when_renamed():
    assert loads(dumps({"a/b/c": 1}), rename={"a/": "x/"}) == {"x/b/c": 1}


def test_a_path_with_glob_characters_matches_itself():
    assert loads(dumps({"w[0]": 1, "other": 2}), only=["w[0]"]) == {"w[0]": 1}


def test_a_shared_container_is_found_on_each_of_its_paths():
    shared = {"w": np.ones(1), "n": 2}
    data = dumps({"a": shared, "b": shared})
    assert loads(data, only=["b/n"]) == {"b": {"n": 2}}
    both = loads(data, only=["*/n"])
    assert both["a"] is both["b"]
    assert list(tk.open(io.BytesIO(data)).tensors) == ["a/w", "b/w"]


def test_a_field_of_an_object_can_be_taken_without_its_class():
    assert loads(dumps({"config": Config("c", np.arange(2))}), subtree="config/weights").tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"subtree": "small"}, {"only": ["small"]}])
def test_the_rest_is_not_read(options):
    file = Counting(dumps({"large": np.ones(1 << 20), "text": "x" * (1 << 20), "small": np.ones(4)}))
    tk.load(file, **options)
    assert file.total == 4096 + 32
