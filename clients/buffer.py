"""Arrays in shared memory, which workers read and write in place."""

from __future__ import annotations

import math
import mmap
import operator
import os
from collections.abc import Iterable
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trilane.clients.memory.segments import Segment, Shared
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol.client import MAX_RANK
from trilane.runtime.tensors import DTYPE_NAMES, DTYPES, Array, TensorSpec

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | TensorSpec


class Buffer:
    """An array in shared memory, from ``client.buffer`` or ``client.import_buffer``.

    As an input, or in ``out=``, it is not copied; leave it alone until that request has ended.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        segment: Segment,
        start: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._endpoint, self._shape, self._dtype = endpoint, shape, dtype
        found, offset = os.fstat(segment.fd.number), start % mmap.PAGESIZE
        file = found.st_dev, found.st_ino
        self._shared: Shared | None = Shared(segment, offset, shape, self.nbytes, file, start)
        self._writable = not memoryview(segment.mapping).readonly

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    @property
    def writable(self) -> bool:
        """False for a file that was imported read-only."""
        return self._writable

    @property
    def array(self) -> Array:
        """A view of the memory, which stays valid after ``close``."""
        if self._endpoint.forked:
            self._endpoint.check_usable()
        shared = self._lend(self._endpoint)
        return np.ndarray(self._shape, self._dtype, shared.segment.mapping, shared.offset)

    def fileno(self) -> int:
        """Its descriptor, for another process to map. It stays the buffer's."""
        return self._lend(self._endpoint).segment.fd.number

    def close(self) -> None:
        """Give the memory up. It is freed once no request and no view uses it."""
        self._shared = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Buffer {self._dtype}{list(self._shape)}{'' if self._shared else ', closed'}>"

    def _lend(self, endpoint: Endpoint) -> Shared:
        if endpoint is not self._endpoint:
            raise InvalidArgumentError(
                f"{self!r} belongs to another client. Pass its .array to have it copied."
            )
        if self._shared is None:
            raise InvalidArgumentError("the buffer is closed.")
        return self._shared


def new_buffer(endpoint: Endpoint, shape: ShapeLike, dtype: DTypeLike | None) -> Buffer:
    sizes, kind = parse_shape_and_dtype(shape, dtype)
    return Buffer(
        endpoint, endpoint.allocate(max(math.prod(sizes) * kind.itemsize, 1)), 0, sizes, kind
    )


def parse_shape_and_dtype(
    shape: ShapeLike, dtype: DTypeLike | None
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if isinstance(shape, TensorSpec):
        return _whole_shape(shape), _parse_dtype(shape.dtype if dtype is None else dtype)
    return _parse_shape(shape), _parse_dtype(dtype)


def _whole_shape(spec: TensorSpec) -> tuple[int, ...]:
    if spec.shape is None or None in spec.shape:
        raise InvalidArgumentError(
            f"{spec.name!r} has the dynamic shape {spec.shape}. "
            "Give the sizes: client.buffer(shape, spec.dtype)."
        )
    return tuple(size or 0 for size in spec.shape)


def _parse_shape(shape: SupportsIndex | Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        sizes = (-1,)
    if len(sizes) > MAX_RANK or any(size < 0 for size in sizes):
        raise InvalidArgumentError(
            f"a buffer's shape must be up to {MAX_RANK} whole numbers from 0 up, got {shape!r}."
        )
    return sizes


def _parse_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    try:
        return DTYPES[DTYPE_NAMES[np.dtype("V" if dtype is None else dtype)]]
    except (TypeError, ValueError, KeyError):
        raise InvalidArgumentError(
            f"a buffer's dtype must be one of {', '.join(DTYPES)}, got {dtype!r}."
        ) from None
