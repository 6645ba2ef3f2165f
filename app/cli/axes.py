"""Choosing the sizes of dynamic axes, so that made-up inputs agree with each other."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from trilane.runtime.tensors import TensorSpec

DYNAMIC_SIZE = 64

_Axis = tuple[str, int]
"""An input's name, and the position of one of its axes."""


def default_size(position: int) -> int:
    """Return the size for a dynamic axis that nothing else decides. The first is the batch."""
    return DYNAMIC_SIZE if position else 1


def complete_shapes(
    specs: Sequence[TensorSpec], given: Mapping[str, Sequence[int]], file: str | None
) -> Iterator[TensorSpec]:
    """Give each input that has no ``given`` shape, with a size for every dynamic axis.

    Axes of one name in the model's ``file`` get one size. One without a name gets that of a given
    input's dynamic axis in the same position.
    """
    dynamic = [(s.name, at) for s in specs for at, size in enumerate(s.shape or ()) if size is None]
    has_choice = len(dynamic) > 1 and any(tensor not in given for tensor, _ in dynamic)
    names = _names_in(file) if file and has_choice else {}

    def size_of(axis: _Axis) -> int:
        if axis in names:
            alike = [other for other in dynamic if names.get(other) == names[axis]]
        else:
            alike = [other for other in dynamic if other[1] == axis[1]]
        alike.sort(key=lambda other: other[1] != axis[1])  # Exporters reuse names loosely.
        sizes = (given[tensor][at] for tensor, at in alike if tensor in given)
        return next(sizes, max(default_size(at) for _, at in alike))

    for spec in specs:
        if spec.name not in given:
            declared = enumerate(spec.shape or ())
            shape = [size_of((spec.name, at)) if size is None else size for at, size in declared]
            yield TensorSpec(spec.name, shape, spec.element or spec.dtype)


def _names_in(file: str) -> dict[_Axis, str]:
    """Read the names of the inputs' axes from an ONNX file. Any other file has none."""
    import onnx  # which takes a second
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(os.path.expanduser(file), "protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return {}
    return {
        (info.name, at): dim.dim_param
        for info in model.graph.input
        for at, dim in enumerate(info.type.tensor_type.shape.dim)
        if str(dim.dim_param).isidentifier() and dim.dim_param != "None"
    }
