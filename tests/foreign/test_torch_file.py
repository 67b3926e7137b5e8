"""Each file is written by torch, and must load as it does in torch."""

import pytest

import tensorkeep as tk

from support import pickled
from support.compare import assert_same, dumps, loads
from support.pickled import torch_bytes, torch_loads

FORMS = [(False, protocol) for protocol in range(1, 6)] + [(True, 1), (True, 2), (True, 4)]
GROUPS = [pickled.python_values, pickled.large_values, pickled.numpy_values, pickled.tensors, pickled.unusual_tensors]


@pytest.mark.parametrize(("legacy", "protocol"), FORMS)
@pytest.mark.parametrize("group", GROUPS)
def test_the_closed_table_loads_as_in_torch_with_nothing_allowed(group, legacy, protocol, tmp_path):
    data = torch_bytes(group(), legacy=legacy, protocol=protocol)
    expected, loaded = torch_loads(data), loads(data)
    for key in expected:
        assert_same(expected[key], loaded[key])
    (tmp_path / "p").write_bytes(data)
    assert_same(expected, tk.load(tmp_path / "p", mmap=True))
    with tk.open(tmp_path / "p") as checkpoint:
        assert_same(expected, loads(dumps(checkpoint.tree)))


@pytest.mark.parametrize(("legacy", "protocol"), FORMS[1:4])
def test_generators_keep_their_state(legacy, protocol):
    assert dumps(loads(torch_bytes(pickled.generators(), protocol=protocol))) == dumps(pickled.generators())
