"""Holds a checkpoint in another library's format to all that the verbs promise."""

import io
import warnings

import numpy as np
import pytest
import torch

import tensorkeep as tk

from support.compare import assert_same
from support.streams import Pipe

TENSORS = (np.ndarray, torch.Tensor)


def leaves(tree, path=""):
    if isinstance(tree, (dict, list, tuple)):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(child, f"{path}/{key}" if path else str(key))
    else:
        yield path, tree


def mapped(change, tree):
    if isinstance(tree, dict):
        return {key: mapped(change, child) for key, child in tree.items()}
    return type(tree)(mapped(change, child) for child in tree) if isinstance(tree, (list, tuple)) else change(tree)


def blank(leaf):
    if isinstance(leaf, TENSORS):
        return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else torch.zeros_like(leaf)
    return leaf


def packed(tensor):
    return tensor.copy() if isinstance(tensor, np.ndarray) else tensor.clone(memory_format=torch.contiguous_format)


def assert_reads(expected, path, format, *, checksums, **options):
    """`expected` is what the format's own library gives, with no objects and no ties."""
    assert_same(expected, tk.load(path, **options))
    assert_same(expected, tk.load(path, format=format, mmap=True, **options))
    assert_same(expected, tk.restore(mapped(blank, expected), path))
    tensors = {name: leaf for name, leaf in leaves(expected) if isinstance(leaf, TENSORS)}
    with tk.open(path) as checkpoint:
        assert (checkpoint.format, list(checkpoint.tensors)) == (format, list(tensors))
        for name, tensor in tensors.items():
            assert checkpoint.tensors[name].shape == tuple(tensor.shape)
            for index in [np.s_[1:], np.s_[..., 1::2]] if tensor.ndim and not options else []:
                assert_same(packed(tensor[index]), checkpoint.tensors[name][index])
        tk.save(checkpoint.tree, copy := io.BytesIO())
    assert_same(expected, tk.load(io.BytesIO(copy.getvalue()), **options))
    for name, tensor in list(tensors.items())[-2:] if "" not in tensors else ():
        assert_same(tensor, tk.load(path, subtree=name, **options))
        kept = [leaf for _, leaf in leaves(tk.load(path, only=[name], **options)) if leaf is not None]
        assert_same([tensor], kept)
    with warnings.catch_warnings() if checksums else pytest.warns(tk.TensorkeepWarning, match="no checksums"):
        tk.verify(path)


def assert_streams(expected, data, *, kinds=(io.BytesIO, Pipe)):
    """Two in a row, of which each is read to its own end."""
    for kind in kinds:
        file = kind(data + data)
        assert_same(expected, tk.load(file))
        assert_same(expected, tk.restore(mapped(blank, expected), file))
        assert not file.read()


def assert_cuts_are_refused(data, lengths=None):
    for length in lengths or range(len(data)):
        for kind in (io.BytesIO, Pipe):
            with pytest.raises((tk.CorruptError, tk.FormatError)):
                tk.load(kind(data[:length]))
