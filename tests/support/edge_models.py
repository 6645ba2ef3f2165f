"""Factories of Python models whose tensors are strings, complex or have aliases."""

from pathlib import Path

import numpy as np

from trilane import TensorSpec
from trilane.backend import Function


def installing(*names):
    factories = [f"{name}={__name__}:{name}" for name in names]
    return {"model": factories, "import_path": Path(__file__).resolve().parents[2]}


def _mirror(element):
    def run(x):
        assert x.dtype == object and all(type(item) is element for item in x.flat)
        return x

    return Function(run, [TensorSpec("x", None, element)], [TensorSpec("y", None, element)])


def text():
    return _mirror(str)


def blobs():
    return _mirror(bytes)


def shout():
    """Returns a plain list, which is its one output."""
    words = TensorSpec("words", [None], str)
    return Function(lambda words: [word.upper() for word in words], [words], [words])


def repeat():
    """Repeats each word, and gives the lengths. A count below 0 gives numbers in their place."""

    def run(words, count):
        repeated = words * int(count)
        return np.arange(len(words)) if count < 0 else repeated, [len(word) for word in repeated]

    inputs = TensorSpec("words", [None], str, aliases=["w"]), TensorSpec("count", [], "int64")
    outputs = TensorSpec("long", [None], str, aliases=["l"]), TensorSpec("sizes", [None], "int64")
    return Function(run, inputs, outputs)


def echo():
    return lambda *arrays: arrays


def spell():
    """Declares nothing, and turns numbers into text."""
    return lambda numbers: [str(number) for number in numbers]


def conjugate():
    z = TensorSpec("z", [None], "complex64")
    return Function(np.conj, [z], [z])


def aliased():
    """Each side has an alias that is another tensor's name, and one that two tensors share."""

    def vectors(first, second, own):
        return (
            TensorSpec(first, [2], "float32", aliases=[own[0], second, "both"]),
            TensorSpec(second, [2], "float32", aliases=[own[1], "both"]),
        )

    inputs, outputs = vectors("a", "b", ["left", "right"]), vectors("s", "d", ["sum", "difference"])
    return Function(lambda a, b: (a + b, a - b), inputs, outputs)
