"""Files with valid checksums and lying contents."""

import base64
import json

import numpy as np
import xxhash

from support.compare import dumps
from support.forge import Parts, seal, with_nodes


def changed(change, state=None):
    base = np.arange(12.0).reshape(3, 4)
    parts = Parts.of(dumps({"a": base, "view": base[1:, ::2], "b": np.ones(3)} if state is None else state))
    change(parts)
    return parts.file()


def stored(field, value, number=0):
    return changed(lambda parts: parts.manifest["tensors"][number].__setitem__(field, value))


def view(*fields):
    return changed(lambda parts: parts.node("tensor").__setitem__(3, list(fields)))


def entry(name, **fields):
    return changed(lambda parts: parts.entries[name].update(fields))


def composite(kind, args=(), items=(), keys=(), values=(), state=None, name=""):
    return ["composite", kind, list(args), list(items), list(keys), list(values), state, name]


def doubling(kind, field="args"):
    """Node 60 stands for 2**60 values."""
    return ["x", *(composite(kind, **{field: [at, at]}) for at in range(60))]


def in_folder(name):
    return changed(lambda parts: parts.manifest.update(files=[{"name": name, "size": 1, "checksum": ""}]))


def replacing(state, old, new):
    def change(parts):
        nodes = parts.manifest["nodes"]
        assert any(isinstance(node, str) and old in node for node in nodes)
        nodes[:] = [node.replace(old, new) if isinstance(node, str) else node for node in nodes]

    return changed(change, state)


def big(value):
    return ["scalar", "int", base64.b64encode(value.to_bytes(value.bit_length() // 8 + 1, "little")).decode()]


def manifest_last(parts):
    text = json.dumps(parts.manifest).encode()
    ends = [len(parts.data), len(parts.data) + len(text)]
    parts.entries["m"] = {"dtype": "U8", "shape": [len(text)], "data_offsets": ends}
    parts.metadata["tensorkeep.chunks"] += xxhash.xxh3_128_hexdigest(text)
    parts.description["manifest_entry"], parts.manifest, parts.data = "m", None, parts.data + text


def colliding_keys():
    count = 40_000
    return with_nodes([*(big(n * (2**61 - 1)) for n in range(count)), composite("set", items=range(count))])


def terabyte(parts):
    parts.manifest["tensors"][0][1] = [1 << 37]
    parts.entries["a"].update(shape=[1 << 37], data_offsets=[0, 1 << 40])
    parts.description["chunk_size"] = 1 << 24
    parts.metadata["tensorkeep.chunks"] = "0" * 32 * (1 << 16)


CASES = {
    "a size that overflows": lambda: stored(1, [1 << 40, 1 << 40]),
    "a size that wraps to the true one": lambda: stored(1, [(1 << 61) + 3, 4]),
    "a negative size": lambda: stored(1, [-3, -4]),
    "a size beyond its entry": lambda: stored(1, [1 << 30], 1),
    "a terabyte that is not there": lambda: changed(terabyte, {"a": np.ones(1)}),
    "an empty tensor of vast axes": lambda: stored(1, [0, 1 << 62, 1 << 62]),
    "too many axes": lambda: stored(1, [1] * 100_000),
    "pointers as a dtype": lambda: stored(0, 'numpy:"|O"'),
    "a dtype that cannot be hashed": lambda: stored(
        0, 'numpy:{"fields":[["a","<f8",0,[]]],"itemsize":8,"aligned":false,"record":false}'
    ),
    "a deep dtype": lambda: stored(0, "numpy:" + '{"base":' * 100_000),
    "overlapping entries": lambda: entry("b", data_offsets=[72, 96]),
    "a hole between entries": lambda: entry("b", data_offsets=[104, 128]),
    "an entry that runs backward": lambda: entry("b", data_offsets=[96, 72]),
    "an entry whose shape is not its tensor's": lambda: entry("a", shape=[4, 3]),
    "two tensors in one entry": lambda: changed(lambda p: p.manifest["tensors"].append(p.manifest["tensors"][0])),
    "strides outside their storage": lambda: stored(3, [800], 1),
    "a view past the end": lambda: view("float64", [4], [32], 0),
    "a view before the start": lambda: view("float64", [2], [-8], 0),
    "a view whose reach overflows": lambda: view("float64", [3], [(1 << 63) - 8], 8),
    "a file name that climbs out": lambda: in_folder("../data-0000000000000000-00000.safetensors"),
    "an absolute file name": lambda: in_folder("/data-0000000000000000-00000.safetensors"),
    "a file name with a backslash": lambda: in_folder("..\\secret"),
    "deep nesting": lambda: with_nodes([None, *(composite("list", items=[at]) for at in range(50_000))]),
    "deep nesting by short steps": lambda: with_nodes(
        [None, *(composite("tuple", [at]) for at in range(5000)), composite("set", items=range(0, 5001, 500))]
    ),
    "deep JSON in the manifest": lambda: changed(lambda p: setattr(p, "manifest", '{"x":' + "[" * 1_000_000)),
    "deep JSON in the header": lambda: seal(dumps(1)[8:4096].rstrip()[:-1] + b',"x":' + b"[" * 1_000_000),
    "a tuple inside itself": lambda: with_nodes([composite("tuple", [0])]),
    "a node that is not there": lambda: with_nodes([composite("list", items=[7])]),
    "a key that blows up when hashed": lambda: with_nodes(
        [*doubling("tuple"), composite("dict", keys=[60], values=[0])]
    ),
    "a member that blows up when hashed": lambda: with_nodes([*doubling("tuple"), composite("frozenset", [60])]),
    "an opaque's key that blows up": lambda: with_nodes(
        [*doubling("tuple"), composite("new", keys=[60], values=[0], name="a:B")]
    ),
    "an argument that blows up when printed": lambda: with_nodes(
        [*doubling("list", "items"), composite("Decimal", [60])]
    ),
    "one long text copied many times": lambda: with_nodes(
        ["1" * 1_000_000, *[composite("Decimal", [0])] * 20_000, composite("list", items=range(20_001))]
    ),
    "an expanded view that has to be copied": lambda: changed(
        lambda parts: parts.node("tensor").__setitem__(slice(2, 4), ["torch", ["float64", [2, 1 << 30], [-8, 0], 8]])
    ),
    "an expanded view that has to be swapped": lambda: changed(
        lambda parts: parts.node("tensor").__setitem__(3, ["float64", [1 << 30], [0], 0]), np.ones(1, ">f8")
    ),
    "a class for every named tuple": lambda: with_nodes(
        [*(composite("namedtuple", name=f"a:B{n}") for n in range(30_000)), composite("list", items=range(30_000))]
    ),
    "many fractions of two long integers": lambda: with_nodes(
        [big(3**160_000), big(7**90_000), *[composite("Fraction", [0, 1])] * 400, composite("list", items=range(402))]
    ),
    "a long integer to compare with a decimal": lambda: with_nodes(
        [big(1 << 2_000_000), str(hash(1 << 2_000_000)), composite("Decimal", [1]), composite("set", items=[0, 2])]
    ),
    "a seed of a long text": lambda: replacing(np.random.SeedSequence(7), ":7,", f':["0x{"f" * 200_000}"],'),
    "records of nothing but padding": lambda: replacing(np.zeros(9, "O,"), '"itemsize":8', '"itemsize":80000000'),
    "a manifest behind the tensors": lambda: changed(manifest_last),
    "keys of one hash": colliding_keys,
    "a key twice": lambda: with_nodes([1, True, composite("dict", keys=[0, 1], values=[0, 1])]),
    "a call that is not named as one": lambda: with_nodes(["x", composite("list", name="builtins:print")]),
    "a generator's position outside its state": lambda: replacing(
        np.random.RandomState(0), '"pos":624', '"pos":-99999999'
    ),
    "a vast entropy pool": lambda: replacing(np.random.SeedSequence(0), '"pool_size":4', '"pool_size":99999999'),
    "a scalar that is a pointer": lambda: replacing(np.float64(1), "<f8", "|O"),
    "a header length past the limit": lambda: (1 << 40).to_bytes(8, "little") + b"{}",
}
