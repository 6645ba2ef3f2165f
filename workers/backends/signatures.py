"""The signature that a model gets on an engine: the compute core's, unless they disagree."""

from __future__ import annotations

from trilane.runtime.errors import InvalidModelError
from trilane.runtime.tensors import Signature, TensorSpec
from trilane.workers.compute.shapes import OperandError, check_limits


def agreed_signature(own: Signature, common: Signature | None) -> Signature:
    """Choose between an engine's ``own`` signature and what ``common_signature`` gave.

    The core's is taken if it refuses no input that the engine's allows, and contradicts none of
    its outputs. The limits on a tensor's rank and size hold either way.
    """
    for spec in (*own.inputs, *own.outputs):
        try:
            check_limits(tuple(size or 0 for size in spec.shape or ()))
        except OperandError as error:
            raise InvalidModelError(f"the model's {spec.name!r} {error}") from None
    if common is None or _tensors(common) != _tensors(own):
        return own
    if any(a.shape != b.shape for a, b in zip(common.inputs, own.inputs, strict=True)):
        return own
    return own if any(map(_contradict, common.outputs, own.outputs)) else common


def _tensors(signature: Signature) -> list[list[object]]:
    return [[(spec.name, spec.dtype) for spec in side] for side in signature]


def _contradict(a: TensorSpec, b: TensorSpec) -> bool:
    if a.shape is None or b.shape is None:
        return False
    sizes = zip(a.shape, b.shape, strict=False)
    return len(a.shape) != len(b.shape) or any(None not in (x, y) and x != y for x, y in sizes)
