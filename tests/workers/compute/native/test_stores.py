"""A store of a vector's first lanes writes those alone, whatever LLVM merges into it."""

import ctypes
import struct

import numpy as np
import pytest

from trilane.workers.compute.native import loader
from trilane.workers.compute.native.assembler import assemble
from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.target import supported_targets
from trilane.workers.compute.native.vector.memory import Span, pointer
from trilane.workers.compute.native.vector.values import clamp

_WIDTH, _LITTER = 32, 0x55


@kernel
def _store_each_count(wide, narrow, saturating):
    """Row n of the result gets the first n + 1 elements of that row of the operand."""
    for row in range(_WIDTH):
        x = pointer("x", wide)[Span(row * _WIDTH, _WIDTH)]
        x = clamp(x, np.iinfo(narrow).min, np.iinfo(narrow).max) if saturating else x
        pointer("out", narrow)[Span(row * 2 * _WIDTH, _WIDTH, row + 1)] = x


@pytest.mark.parametrize("target", supported_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize("saturating", [False, True])
@pytest.mark.parametrize("types", ["i2 i1", "i4 i1", "i4 u1", "i4 i2", "i8 i1", "i8 i2", "i8 i4"])
def test_a_narrowing_store_of_each_count(target, saturating, types):
    wide, narrow = map(np.dtype, types.split())
    x = np.random.default_rng(0).integers(0, _LITTER, (_WIDTH, _WIDTH), wide)
    out = np.full((_WIDTH, 2 * _WIDTH), _LITTER, narrow)
    code = assemble([_store_each_count(wide, narrow, saturating)], target)
    text, addresses = loader.executable(code.text), {"x": x.ctypes.data, "out": out.ctypes.data}
    store = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(loader.address_of(text))
    store(struct.pack("2q", *map(addresses.get, code.entries[0].arguments)))
    expected = np.where(np.tri(*out.shape, dtype=bool), np.tile(x, 2), _LITTER)
    np.testing.assert_array_equal(out, expected)
