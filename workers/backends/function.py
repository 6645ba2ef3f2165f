"""Models that are Python code, which only the operator can install.

Such a model is named by its factory, ``package.module:factory``. ``factory_code`` has its image.
"""

from __future__ import annotations

import contextlib
import gc
import pkgutil
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from trilane.runtime import strings
from trilane.runtime.errors import InvalidArgumentError, InvalidModelError, OperationFailedError
from trilane.runtime.tensors import (
    DTYPE_NAMES,
    Array,
    Element,
    Outputs,
    Signature,
    TensorSpec,
    fits,
    type_name,
)
from trilane.workers.backends.base import Checkpoint, Executable, Results
from trilane.workers.backends.context import CONTEXT

DEVICE = "python"


class Function:
    """What a model's factory returns: a callable on arrays, with its inputs and outputs.

    The callable returns an array, a tuple or list of them, a mapping by name, or the ``Result`` of
    a call. For ``model.generate``, it yields those instead. A factory may also return a bare
    callable, whose inputs then go unchecked and which gets no trial run.

    Text and bytes arrive as arrays of objects. An output of them may be any array or list of
    strings, so a list of strings is one output, where a tuple of them is several.
    """

    def __init__(
        self, call: Callable[..., Any], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> None:
        if not outputs:
            raise InvalidArgumentError("a Function needs at least one output.")
        self.call = call
        self.signature = Signature(tuple(inputs), tuple(outputs))


class PythonModel(Executable):
    """Imports a factory, calls it once, and runs what it returned."""

    def __init__(self, reference: str) -> None:
        try:
            made = _find_factory(reference)()
        except SystemExit as error:
            raise InvalidModelError(f"its code called sys.exit({error.code!r:.500}).") from None
        if not isinstance(made, Function) and not callable(made):
            raise InvalidModelError(
                f"the factory must return a callable or a Function, and gave {made!r:.100}."
            )
        self._call = made.call if isinstance(made, Function) else made
        self.signature = made.signature if isinstance(made, Function) else Signature((), ())

    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        CONTEXT.begin(checkpoint)
        try:
            return self._outputs_of(self._call(*inputs))
        finally:
            CONTEXT.end()

    def generate(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Results:
        CONTEXT.begin(checkpoint)
        try:
            given = self._call(*inputs)
            if not isinstance(given, Generator):
                yield self._outputs_of(given)
                return
            with contextlib.closing(given):
                CONTEXT.checkpoint()
                yield from map(self._outputs_of, given)
        finally:
            CONTEXT.end()

    def _outputs_of(self, given: object) -> Sequence[Array]:
        specs = self.signature.outputs
        if type(given) is np.ndarray:
            values: Sequence[object] = (given,)
        elif isinstance(given, Generator):
            raise InvalidArgumentError(
                "the function yields its results. An app reads them with model.generate, and "
                "no other model can call it."
            )
        elif isinstance(given, list) and _is_one_tensor(given, specs):
            values = (given,)
        elif specs and isinstance(given, Mapping):
            values = [given[spec.name] for spec in specs]
        else:
            values = given if isinstance(given, tuple | list | Outputs) else (given,)
        if not specs:
            return list(map(_as_undeclared, values))
        if len(values) != len(specs):
            raise OperationFailedError(
                f"the function gave {len(values)} outputs, and declares {len(specs)}."
            )
        return list(map(_as_declared, values, specs))

    def warm(self, signature: Signature, checkpoint: Checkpoint) -> None:
        if signature.outputs:
            super().warm(signature, checkpoint)

    def trim(self) -> None:
        """Free the arrays that runs have left in reference cycles."""
        gc.collect()


def _find_factory(reference: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise InvalidModelError(
            f"{error}. Install its package for the daemon, or add its folder to import_path."
        ) from None


def _is_one_tensor(given: list[object], specs: Sequence[TensorSpec]) -> bool:
    """Whether a list that a function returned is a tensor of strings, and not a list of outputs."""
    if not specs:
        return bool(given) and all(isinstance(item, str | bytes) for item in given)
    has_arrays = any(isinstance(item, np.ndarray) for item in given)
    return len(specs) == 1 and specs[0].element is not None and not has_arrays


def _as_strings(value: object, element: Element) -> Array:
    try:
        return strings.as_strings(value, element)
    except ValueError as error:
        raise OperationFailedError(
            f"the function gave {error}, where {element.__name__} is needed."
        ) from None


def _as_undeclared(value: object) -> Array:
    if type(value) is np.ndarray and value.dtype in DTYPE_NAMES:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "STU":
        return value  # Its type tells text from bytes even if it is empty.
    element = strings.element_of(value)
    return _as_strings(value, element) if element else _as_tensor(value)


def _as_tensor(value: object) -> Array:
    array = np.asarray(value)
    if array.dtype not in DTYPE_NAMES:
        raise OperationFailedError(
            f"the function gave a {type(value).__name__} of {array.dtype}, where an array of "
            "numbers or strings is needed. To give outputs by name, declare them with a Function."
        )
    return array


def _as_declared(value: object, spec: TensorSpec) -> Array:
    """Check an output against its spec. One float type is converted to another."""
    if type(value) is np.ndarray and value.dtype is spec.dtype and value.shape == spec.shape:
        return value
    if spec.element:
        array = _as_strings(value, spec.element)
    else:
        array = np.asarray(value) if spec.dtype.kind == "c" else _as_tensor(value)
    converts = array.dtype == spec.dtype or array.dtype.kind == spec.dtype.kind in "fc"
    if not converts or not fits(spec.shape, array.shape):
        raise OperationFailedError(
            f"the function gave {array.dtype} of shape {array.shape} as {spec.name!r}, "
            f"and declares {type_name(spec)} of shape {spec.shape}."
        )
    return array.astype(spec.dtype, copy=False)
