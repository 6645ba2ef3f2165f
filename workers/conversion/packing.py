"""Unpacking a request's tensors of text and bytes for a backend, and packing those it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trilane.runtime import strings
from trilane.runtime.errors import InvalidDataError, OperationFailedError
from trilane.runtime.tensors import Array, Element, Signature, fits

_STRINGS = "OSTU"  # the kinds of numpy's types that hold them


class Packing:
    """Converts a model's packed tensors. One that declares no tensors may have any."""

    def __init__(self, signature: Signature, check_memory: Callable[[int], None]) -> None:
        self._inputs, self._outputs = signature
        self._check_memory = check_memory

    def unpack_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        for array in inputs:  # A tiny request of numbers would notice the cost of a new list.
            if array.dtype.names:
                return [self._unpack(i, x) if x.dtype.names else x for i, x in enumerate(inputs)]
        return inputs

    def pack_outputs(self, outputs: Sequence[Array]) -> Sequence[Array]:
        for array in outputs:
            if array.dtype.kind in _STRINGS:
                return [self._pack(index, x) for index, x in enumerate(outputs)]
        return outputs

    def _unpack(self, index: int, packed: Array) -> Array:
        spec = self._inputs[index] if self._inputs else None
        subject = f"input {spec.name if spec else index!r}"
        try:
            array = strings.unpack(packed, self._check_memory)
        except ValueError as error:
            raise InvalidDataError(f"{subject} is not packed as it should be: {error}.") from None
        if spec and not fits(spec.shape, array.shape):
            raise InvalidDataError(f"{subject} needs shape {spec.shape}, got {array.shape}.")
        array.setflags(write=False)
        return array

    def _pack(self, index: int, array: Array) -> Array:
        if array.dtype.kind not in _STRINGS:
            return array
        spec = self._outputs[index] if index < len(self._outputs) else None
        element: Element | None = spec.element if spec else strings.element_of(array)
        if element is None:
            return array  # Delivering it says what was promised instead.
        try:
            return strings.pack(strings.as_strings(array, element), element)
        except ValueError as error:
            raise OperationFailedError(
                f"output {spec.name if spec else index!r} needs {element.__name__}, "
                f"and the model gave {error}."
            ) from None
