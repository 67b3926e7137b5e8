"""Writes a pickle from recipes, which name classes and functions without importing them.

It is of protocol 2, and uses only the opcodes that torch's `weights_only` reader knows wherever they will do.
Large values stay where they are until the file is written.
"""

import pickle
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkeep import dtypes, trampoline
from tensorkeep.arrays.base import UnstorableError, host_bytes
from tensorkeep.format import scalars
from tensorkeep.memory import Bytes
from tensorkeep.transfer.sequence import Part, Recoded, chunks
from tensorkeep.transfer.writes import Content

_LONG_FROM = 1 << 32
_LARGEST_INLINE = 1 << 16
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


class Node(NamedTuple):
    """A value that is written once, however often it is met."""

    key: Hashable


class Name(NamedTuple):
    module: str
    name: str


class Raw(NamedTuple):
    """Opcodes, which take the `operands` off the stack and leave one value."""

    parts: Sequence[Part]
    operands: Sequence[Any] = ()


class Filled(NamedTuple):
    """A value that exists before what it holds, which may therefore lead back to it."""

    value: Any
    items: Sequence[Any] = ()
    pairs: Sequence[tuple[Any, Any]] = ()
    state: Any = None


class Settled(NamedTuple):
    """A value that is made from a copy of its attributes, which must be complete by then."""

    value: Any


def call(function: Any, *args: Any) -> Raw:
    return Raw([pickle.REDUCE], (function, args))


def new(cls: Any, *args: Any) -> Raw:
    return Raw([pickle.NEWOBJ], (cls, args))


def builtin(name: str) -> Name:
    return Name("__builtin__", name)  # as protocol 2 spells it


def text(content: Content | Recoded) -> Raw:
    return _sized(pickle.BINUNICODE, pickle.BINUNICODE8, content)


def binary(content: Content, *, plain: bool = False) -> Raw:
    """Protocol 2 has bytes only as Latin-1 text. `plain` takes a later opcode, which `weights_only` refuses."""
    if not plain and content.nbytes < _LONG_FROM:
        size = content.nbytes + sum(int(np.count_nonzero(chunk >= 128)) for chunk in chunks(content))
        if size < _LONG_FROM:
            widened = Recoded(content, lambda chunk: str(chunk.data, "latin-1").encode(), size)
            return call(Name("_codecs", "encode"), text(widened), "latin1")
    return _sized(pickle.BINBYTES, pickle.BINBYTES8, content)


def integer(content: Content) -> Raw:
    if content.nbytes < 256:
        return Raw([pickle.LONG1 + bytes([content.nbytes]), content])
    if content.nbytes >= 1 << 31:
        raise UnstorableError("an integer of over 2 GiB")
    return Raw([pickle.LONG4 + struct.pack("<i", content.nbytes), content])


def numbers(kind: str, dtype: str, content: Content) -> Raw:
    """A list or a tuple of numbers, each of which takes the same room."""
    lead, order = {"int64": (pickle.LONG1 + b"\x08", 1), "float64": (pickle.BINFLOAT, -1), "bool": (b"", 1)}[dtype]
    itemsize = dtypes.NAMED[dtype].itemsize

    def recode(chunk: Bytes) -> bytes:
        if dtype == "bool":
            return np.where(chunk, pickle.NEWTRUE[0], pickle.NEWFALSE[0]).astype(np.uint8).tobytes()
        rows = np.empty((len(chunk) // itemsize, len(lead) + itemsize), np.uint8)
        rows[:, : len(lead)], rows[:, len(lead) :] = list(lead), chunk.reshape(-1, itemsize)[:, ::order]
        return rows.tobytes()

    body = Recoded(content, recode, content.nbytes // itemsize * (len(lead) + itemsize))
    start, end = (pickle.EMPTY_LIST, pickle.APPENDS) if kind == "list" else (b"", pickle.TUPLE)
    return Raw([start + pickle.MARK, body, end])


def _sized(short: bytes, long: bytes, content: Content | Recoded) -> Raw:
    size = content.nbytes
    return Raw([short + struct.pack("<I", size) if size < _LONG_FROM else long + struct.pack("<Q", size), content])


class Pickler:
    """Takes the types above, scalars, tuples, lists and dicts. `recipe` says what a `Node` stands for."""

    def __init__(self, recipe: Callable[[Any], Any]) -> None:
        self._recipe = recipe
        self._parts: list[Part] = []
        self._bytes = bytearray(pickle.PROTO + b"\2")
        self._memo: dict[Hashable, int] = {}
        self._entered: dict[Hashable, int] = {}  # with the size of the memo at that time
        self.failures: dict[Hashable, str] = {}

    def dump(self, value: Any) -> list[Part]:
        trampoline.run(self._write([value]))
        return [*self._parts, bytes(self._bytes + pickle.STOP)]

    def _write(self, values: Sequence[Any]) -> trampoline.Call[None]:
        for value in values:
            cls: Any = type(value)
            if cls in (Node, Name) and (cls, value) in self._memo:
                self._refer(pickle.BINGET, pickle.LONG_BINGET, (cls, value))
            elif cls is Node:
                yield self._node(value)
            elif cls is Name:
                yield self._name(value)
            elif cls is Raw:
                if value.operands:
                    yield self._write(value.operands)
                self._add(value.parts)
            elif cls is Settled:
                yield self._write(value)
            elif cls is Filled:
                yield self._write([value.value])
                yield self._fill(value)
            elif cls is tuple:
                self._bytes += pickle.MARK if value else pickle.EMPTY_TUPLE
                if value:
                    yield self._write(value)
                    self._bytes += pickle.TUPLE
            elif cls in (list, dict):
                self._bytes += pickle.EMPTY_LIST if cls is list else pickle.EMPTY_DICT
                yield self._fill(Filled(None, value) if cls is list else Filled(None, pairs=list(value.items())))
            elif (spelled := self._scalar(value)) is not None:
                yield self._write([spelled])

    def _node(self, node: Node) -> trampoline.Call[None]:
        key = (Node, node)
        try:
            if self._entered.get(key) == len(self._memo):
                raise UnstorableError("it is among the arguments from which pickle would make it")
            self._entered[key] = len(self._memo)
            recipe = self._recipe(node.key)
        except UnstorableError as error:
            self.failures[node.key], recipe = str(error), None
        yield self._write([recipe.value if type(recipe) is Filled else recipe])
        if key in self._memo:  # its arguments led back to it, and that one is the one that they hold
            if type(recipe) is Settled:
                self.failures[node.key] = "its attributes lead back to it, and pickle would lose them"
            self._bytes += pickle.POP
            self._refer(pickle.BINGET, pickle.LONG_BINGET, key)
            return
        self._remember(key)
        if type(recipe) is Filled:
            yield self._fill(recipe)

    def _name(self, named: Name) -> trampoline.Call[None]:
        owner, _, last = named.name.rpartition(".")
        if owner:  # protocol 2 has no qualified names
            yield self._write([call(builtin("getattr"), Name(named.module, owner), last)])
        else:
            assert "\n" not in named.module + last
            self._bytes += pickle.GLOBAL + f"{named.module}\n{last}\n".encode()
        self._remember((Name, named))

    def _fill(self, filled: Filled) -> trampoline.Call[None]:
        pairs = [part for pair in filled.pairs for part in pair]
        for members, opcode in ((filled.items, pickle.APPENDS), (pairs, pickle.SETITEMS)):
            if members:
                self._bytes += pickle.MARK
                yield self._write(members)
                self._bytes += opcode
        if filled.state is not None:
            yield self._write([filled.state])
            self._bytes += pickle.BUILD

    def _scalar(self, value: Any) -> Raw | None:
        """Write it, or return what to write for it."""
        cls = type(value)
        if value is None or cls is bool:
            self._bytes += _CONSTANTS[value]
        elif cls is int and 0 <= value < 256:
            self._bytes += pickle.BININT1 + bytes([value])
        elif cls is int and abs(value) < 1 << 31:
            self._bytes += pickle.BININT + struct.pack("<i", value)
        elif cls is float:
            self._bytes += pickle.BINFLOAT + struct.pack(">d", value)
        elif cls is complex:
            return call(builtin("complex"), value.real, value.imag)
        elif cls is bytearray:
            return call(builtin("bytearray"), bytes(value))
        elif cls is str and len(value) <= _LARGEST_INLINE:
            data = scalars.CODECS["str"].encode(value)
            self._bytes += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        else:
            spell = integer if cls is int else text if cls is str else binary
            return spell(host_bytes(scalars.CODECS[cls.__name__].encode(value)))
        return None

    def _add(self, parts: Sequence[Part]) -> None:
        for part in parts:
            if isinstance(part, bytes):
                self._bytes += part
            else:
                self._parts += [bytes(self._bytes), part]
                self._bytes.clear()

    def _remember(self, key: Hashable) -> None:
        self._memo[key] = len(self._memo)
        self._refer(pickle.BINPUT, pickle.LONG_BINPUT, key)

    def _refer(self, short: bytes, long: bytes, key: Hashable) -> None:
        number = self._memo[key]
        self._bytes += short + bytes([number]) if number < 256 else long + struct.pack("<I", number)
