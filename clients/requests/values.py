"""Turning whatever a caller holds into the array for one input.

Other libraries' tensors and pictures are known by their methods, so none of them is imported.
"""

from __future__ import annotations

import contextlib
import numbers
import reprlib
from typing import Any

import numpy as np

from trilane.clients.memory.placement import PIECE_ELEMENTS
from trilane.runtime import strings
from trilane.runtime.errors import InvalidDataError
from trilane.runtime.protocol.records import MAX_RANK
from trilane.runtime.tensors import Array, TensorSpec, as_checked, check_shape, fits, type_name

SCALARS = int, float, complex, str, bytes, np.generic
LISTS = list, tuple, range

_FAMILY = {"f": "float", "i": "integer", "u": "integer", "b": "bool", "c": "complex"}
_FOR_A_PICTURE = (
    " A picture is (height, width, channels). Change those with its resize and convert, or if the"
    " model has its channels first, load it with input_info=TensorInfo(layout='NHWC')."
)
_FOR_RESIZING = " To have LiteRT resize the model, load it with device='litert'."


class _UnsuitableError(Exception):
    """It says what came instead of an input's type. ``as_input`` adds which input it was."""


def as_input(model: str, spec: TensorSpec, value: Any, device: str) -> Array:
    """Check a value against an input, and return its array, which for strings is packed.

    ``spec`` is the input as it is declared. On the model's ``device`` it may take other shapes too.
    An array of another type is not cast here, but when it is copied to shared memory. The
    values of a large one are checked only then too, by ``copy_input``.
    """
    try:
        if spec.element:  # onnxruntime spells objects, such as the NaN of a table's empty cell.
            spell = device == "onnxruntime" and _holds_objects(value)
            array = strings.as_strings(value, spec.element, spell=spell)
        else:
            array = _numbers(spec, value)
        if array.ndim > MAX_RANK:
            raise _UnsuitableError(f"{array.ndim} axes; the limit is {MAX_RANK}")
        if not _takes(device, spec, array):
            array = _with_implied_axes(spec, value, array)
            if not _takes(device, spec, array):
                check_shape(model, spec, array.shape, _remedy(spec, value, array, device))
        if spec.element:
            return strings.pack(array, spec.element)
    except InvalidDataError:
        raise
    except (_UnsuitableError, ValueError) as error:
        raise InvalidDataError(
            f"input {spec.name!r} of {model!r} needs {type_name(spec)}, got {error}."
        ) from None
    if array.size <= PIECE_ELEMENTS:
        check_range(model, spec, array)
    return array


def _takes(device: str, spec: TensorSpec, array: Array) -> bool:
    return fits(as_checked(spec, device).shape, array.shape)


def _remedy(spec: TensorSpec, value: object, array: Array, device: str) -> str:
    if is_picture(value):
        return _FOR_A_PICTURE
    return _FOR_RESIZING if device == "core" and _takes("litert", spec, array) else ""


def check_range(model: str, spec: TensorSpec, array: Array) -> None:
    """Refuse integers that do not fit the input's type."""
    if spec.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, spec.dtype):
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(spec.dtype)
        if low < limits.min or high > limits.max:
            raise InvalidDataError(
                f"input {spec.name!r} of {model!r} needs {spec.dtype}, "
                f"got {array.dtype} values from {low} to {high}, which do not fit."
            )


def check_array(model: str, spec: TensorSpec, array: Array, device: str) -> None:
    """Raise what a request would raise for this array as that input."""
    check_range(model, spec, as_input(model, spec, array, device))


def is_picture(value: object) -> bool:
    """Whether this is an image of PIL's."""
    return hasattr(value, "getbands")


def view(value: Any) -> Array:
    """Return a value as an array, without a copy where its library allows that."""
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError):  # So says torch of a tensor that has a gradient, or bfloat16.
        if hasattr(value, "detach"):
            tensor = value.float() if "bfloat" in str(value.dtype) else value
            return np.asarray(tensor.numpy(force=True))
        if isinstance(value, LISTS):
            return np.array([view(item) for item in value])
        raise
    if array.dtype.kind == "O" and not array.ndim:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        if hasattr(value, "numpy"):
            return np.asarray(value.numpy())
    return array


def _holds_objects(value: object) -> bool:
    if isinstance(value, LISTS):
        return True
    with contextlib.suppress(Exception):  # Converting it says what is wrong.
        return hasattr(value, "__array__") and view(value).dtype.kind == "O"
    return False


def _numbers(spec: TensorSpec, value: Any) -> Array:
    """Return an array that is safe to cast: floats for floats, and integers for integers."""
    try:
        array = view(memoryview(value) if type(value) is bytes else value)
    except Exception as error:  # Other libraries' tensors raise what they like.
        raise _UnsuitableError(
            f"a {type(value).__name__} that is none of the things that numpy can view: {error}"
        ) from None
    family = _FAMILY.get(array.dtype.kind)
    if family == _FAMILY[spec.dtype.kind]:
        return array
    if not array.size:
        return np.empty(array.shape, spec.dtype)
    if array.dtype.kind in "fiubOUS" and isinstance(value, (*LISTS, numbers.Number, np.bool_)):
        return _by_value(value, array, spec.dtype)
    got = array.dtype if family or isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    if family in (None, "complex"):
        raise _UnsuitableError(f"{got}, which does not hold numbers of such a type")
    raise _UnsuitableError(
        f"{got}. An array is not converted to another kind of number, since the model may expect "
        f"it scaled. Convert it with array.astype({spec.dtype.name!r}), or describe it to load "
        "with input_info"
    )


def _by_value(value: Any, viewed: Array, dtype: np.dtype[Any]) -> Array:
    """Convert a list or a number to any type, or name the first value that it cannot hold.

    A list is converted as onnxruntime does it, so it loses any fractions. A number must be kept.
    """
    try:
        array = _converted(value, dtype)
    except RuntimeError:  # Only ``view`` reads a list of tensors that have gradients.
        array = _converted(value := viewed.tolist(), dtype)
    if array is not None and (isinstance(value, LISTS) or dtype.kind in "fc" or array == value):
        return array
    misfit = next((x for x in np.array(value, object).flat if _converted(x, dtype) is None), value)
    raise _UnsuitableError(f"the value {reprlib.repr(misfit)}, which that type cannot hold")


def _converted(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """Convert values, unless that fails or one is out of an integer type's range."""
    with contextlib.suppress(TypeError, ValueError, ArithmeticError), np.errstate(all="ignore"):
        array = np.array(value, dtype)
        if dtype.kind in "fcb" or (np.abs(array - np.array(value, float)) < 1).all():
            return array
    return None


def _with_implied_axes(spec: TensorSpec, value: object, array: Array) -> Array:
    """Give a scalar or a picture the axes of size 1 that it cannot have by itself.

    For an input that is a scalar, one element may have any axes.
    """
    shapes: list[tuple[int, ...]] = []
    if isinstance(value, SCALARS) or spec.shape == ():
        shapes = [(1,) * len(spec.shape or ())] if array.size == 1 else []
    elif is_picture(value):
        shapes = [(1, *array.shape)]
        if array.ndim == 2:  # It is grey, and so has one channel.
            shapes += (*array.shape, 1), (1, *array.shape, 1), (1, 1, *array.shape)
    return array.reshape(next((s for s in shapes if fits(spec.shape, s)), array.shape))
