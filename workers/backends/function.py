"""Models that are Python code, which only the operator can install.

The image of such a model is the reference to its factory, ``package.module:factory``.
"""

from __future__ import annotations

import gc
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trilane.runtime.errors import InvalidArgumentError, InvalidModelError, OperationFailedError
from trilane.runtime.tensors import DTYPE_NAMES, Array, Signature, TensorSpec, fits
from trilane.workers.backends.base import Checkpoint, Executable

DEVICE = "python"


class Function:
    """What a model's factory returns: a callable on arrays, with its inputs and outputs.

    The callable returns an array, a tuple or list of them, or a mapping by name. A factory may also
    return a bare callable, whose inputs then go unchecked and which gets no trial run.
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
            factory = pkgutil.resolve_name(reference)
        except (ImportError, AttributeError) as error:
            raise InvalidModelError(
                f"{error}. Install its package for the daemon, or add its folder to import_path."
            ) from None
        made = factory()
        if not isinstance(made, Function) and not callable(made):
            raise InvalidModelError(
                f"the factory must return a callable or a Function, and gave {made!r:.100}."
            )
        self._call = made.call if isinstance(made, Function) else made
        self.signature = made.signature if isinstance(made, Function) else Signature((), ())

    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        given, specs = self._call(*inputs), self.signature.outputs
        if type(given) is np.ndarray:
            values: Sequence[object] = (given,)
        elif specs and isinstance(given, Mapping):
            values = [given[spec.name] for spec in specs]
        else:
            values = given if isinstance(given, tuple | list) else (given,)
        if not specs:
            return list(map(_as_tensor, values))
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


def _as_tensor(value: object) -> Array:
    array = np.asarray(value)
    if array.dtype not in DTYPE_NAMES:
        raise OperationFailedError(
            f"the function gave a {type(value).__name__} of {array.dtype}, where an array of "
            "numbers is needed. To give outputs by name, declare them with a Function."
        )
    return array


def _as_declared(value: object, spec: TensorSpec) -> Array:
    """Check an output against its spec. One float type is converted to another."""
    if type(value) is np.ndarray and value.dtype is spec.dtype and value.shape == spec.shape:
        return value
    array = _as_tensor(value)
    converts = array.dtype == spec.dtype or array.dtype.kind == spec.dtype.kind == "f"
    if not converts or not fits(spec.shape, array.shape):
        raise OperationFailedError(
            f"the function gave {array.dtype} of shape {array.shape} as {spec.name!r}, "
            f"and declares {spec.dtype} of shape {spec.shape}."
        )
    return array.astype(spec.dtype, copy=False)
