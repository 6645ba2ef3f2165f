"""Inputs for a model: from files, or made up."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from trilane.clients.arguments import bind_inputs
from trilane.clients.blocking import Model
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.tensors import Array, TensorSpec

DYNAMIC_SIZE = 64
_MOST_ELEMENTS = 2**28


def read_inputs(specs: Sequence[TensorSpec], assignments: Sequence[str]) -> dict[str, Array]:
    """Each assignment is NAME=FILE. Names and paths may both contain "="."""
    inputs: dict[str, Array] = {}
    names = sorted((spec.name for spec in specs), key=len, reverse=True)
    for text in assignments:
        name = next((name for name in names if text.startswith(f"{name}=")), None)
        if name is not None:
            path = text[len(name) + 1 :]
        elif len(names) == 1 and ("=" not in text or os.path.exists(text)):
            name, path = names[0], text
        else:
            raise InvalidArgumentError(
                f"--input must be NAME=FILE.npy with a name from {names}, got {text!r}."
            )
        if name in inputs:
            raise InvalidArgumentError(f"input {name!r} is given twice.")
        inputs[name] = read_array(name, path)
    return inputs


def read_array(name: str, path: str) -> Array:
    subject = f"cannot read input {name!r} from {path!r}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InvalidDataError(f"{subject}: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError) as error:
        raise InvalidDataError(
            f"{subject}: it is not a whole .npy file of numbers, as numpy.save writes ({error})."
        ) from None


def given_or_random(model: Model, given: Mapping[str, str | Sequence[int]]) -> list[Array]:
    """From files and shapes by name, checked and in order. The only one needs no name."""
    specs = model.inputs if model.outputs else [TensorSpec(name, None, "float32") for name in given]
    names, inputs = [spec.name for spec in specs], []
    if len(names) == 1 and list(given) == [""]:
        given = {names[0]: given[""]}
    for name in sorted(given.keys() - set(names)):
        raise InvalidArgumentError(f"{model.name!r} has no input {name!r}; its inputs are {names}.")
    for spec in specs:
        source = given.get(spec.name, spec.shape)
        if isinstance(source, str):
            inputs.append(read_array(spec.name, source))
        else:
            inputs.append(random_inputs([TensorSpec(spec.name, source, spec.dtype)])[spec.name])
    if model.outputs:
        bind_inputs(model._registration.endpoint, model.name, specs, inputs)
    return inputs


def random_inputs(specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Seeded. A dynamic first axis gets 1 and other dynamic axes ``DYNAMIC_SIZE``.

    Integers are all 1, which is a valid token, mask and index alike; only bytes are random.
    """
    generator = np.random.default_rng(0)
    inputs: dict[str, Array] = {}
    for spec in specs:
        sizes = enumerate(spec.shape or ())
        shape = [size if size is not None else DYNAMIC_SIZE if axis else 1 for axis, size in sizes]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InvalidArgumentError(
                f"a random input {spec.name!r} of shape {shape} is over the limit of "
                f"{_MOST_ELEMENTS:,} elements."
            )
        if spec.dtype.kind == "f":
            inputs[spec.name] = generator.random(shape).astype(spec.dtype)
        elif spec.dtype.itemsize == 1:
            inputs[spec.name] = generator.integers(0, 128, shape).astype(spec.dtype)
        else:
            inputs[spec.name] = np.ones(shape, spec.dtype)
    return inputs
