"""A model's inputs for a command, which are read from files or made up."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trilane.cli.axes import complete_shapes, default_size
from trilane.clients.requests.values import check_array
from trilane.clients.sync.client import Model
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.tensors import Array, TensorSpec, selectors

_MAX_ELEMENTS = 2**28
_SENTENCE = "The quick brown fox jumps over the lazy dog."


def parse_inputs(model: Model, texts: Sequence[str]) -> dict[str, str | list[int]]:
    """Parse the ``--input`` flags into a path or a shape for each input's name.

    Each reads NAME=FILE or NAME=1,3,224,224, and names and paths may both contain "=". NAME= may be
    left out if the model has one input, or declares none.
    """
    names = (
        [spec.name for spec in model.inputs]
        if model.outputs
        else [f"input_{n}" for n in range(len(texts))]
    )
    keys = {name: name for name in names} | _names_by_alias(model)
    given: dict[str, str | list[int]] = {}
    for number, text in enumerate(texts):
        key = max((key for key in keys if text.startswith(f"{key}=")), key=len, default=None)
        name, value = (None, text) if key is None else (keys[key], text[len(key) + 1 :])
        if (
            name is None
            and (len(names) == 1 or not model.outputs)
            and ("=" not in text or os.path.exists(text))
        ):
            name = names[0 if model.outputs else number]
        if name is None:
            raise InvalidArgumentError(
                f"--input must be NAME=FILE.npy with a name from {names}, got {text!r}."
            )
        if name in given:
            raise InvalidArgumentError(f"input {name!r} is given twice.")
        sizes = re.split("[x,]", value.strip("()[], "))
        is_shape = all(size.strip().isdecimal() for size in sizes) and not os.path.exists(value)
        given[name] = [int(size[:30]) for size in sizes] if is_shape else value
    return {name: given[name] for name in names if name in given}


def _names_by_alias(model: Model) -> dict[str, str]:
    return {alias: model.inputs[index].name for alias, index in selectors(model.inputs).items()}


def _read(name: str, path: str) -> Array:
    subject = f"cannot read input {name!r} from {path!r}"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InvalidDataError(f"{subject}: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError) as error:
        raise InvalidDataError(
            f"{subject}: it is not a whole .npy file of numbers or strings, as numpy.save "
            f"writes ({error})."
        ) from None


def given_or_random(
    model: Model, given: Mapping[str, str | Sequence[int]], file: str | None
) -> list[Array]:
    """Return a model's inputs, checked and in order.

    ``given`` has a file to read, or a shape to fill at random, by name. The rest are random too,
    with sizes that agree with those. ``file`` is the model's, which may name its axes.
    """
    aliases = _names_by_alias(model)
    given = {aliases.get(key, key): source for key, source in given.items()}
    specs = model.inputs if model.outputs else [TensorSpec(name, None, "float32") for name in given]
    names, inputs = [spec.name for spec in specs], {}
    for name in sorted(given.keys() - set(names)):
        raise InvalidArgumentError(f"{model.name!r} has no input {name!r}; its inputs are {names}.")
    for spec in specs:
        if isinstance(source := given.get(spec.name), str):
            inputs[spec.name] = _read(spec.name, source)
        elif source is not None:
            inputs |= random_inputs([TensorSpec(spec.name, source, spec.element or spec.dtype)])
        if source is not None and model.outputs:
            check_array(model.name, spec, inputs[spec.name], model.device)
    shapes = {name: array.shape for name, array in inputs.items()}
    for spec in complete_shapes(specs, shapes, file):
        inputs |= random_inputs([spec])
    return [inputs[name] for name in names]


def random_inputs(specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Make up inputs, the same each time.

    A dynamic axis gets its ``default_size``. Floats and bytes are random. Wider integers are all 1,
    which is a valid token, mask and index alike. Strings are all one short sentence.
    """
    generator = np.random.default_rng(0)
    inputs: dict[str, Array] = {}
    for spec in specs:
        sizes = enumerate(spec.shape or ())
        shape = [default_size(axis) if size is None else size for axis, size in sizes]
        if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise InvalidArgumentError(
                f"a random input {spec.name!r} of shape {shape} is over the limit of "
                f"{_MAX_ELEMENTS:,} elements."
            )
        if spec.element:
            item = _SENTENCE if spec.element is str else _SENTENCE.encode()
            inputs[spec.name] = np.full(shape, item, object)
        elif spec.dtype.kind == "f":
            inputs[spec.name] = generator.random(shape).astype(spec.dtype)
        elif spec.dtype.itemsize == 1:
            inputs[spec.name] = generator.integers(0, 128, shape).astype(spec.dtype)
        else:
            inputs[spec.name] = np.ones(shape, spec.dtype)
    return inputs
