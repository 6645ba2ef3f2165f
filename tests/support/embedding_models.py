"""Factories of models that turn texts into vectors, or nearly do."""

import numpy as np

from trilane import InvalidDataError, TensorSpec, backend

ENDLESS_TEXT = "for ever"
"""Its vector takes until the request is stopped."""


def installed(*names):
    return [f"{name}={__name__}:{name}" for name in names]


def vector_of(text):
    return np.float32([len(text), len(text.encode()) / 3, -ord(text[-1])])


def _embedder(source, target, element=str):
    def embed(texts):
        texts = [text if element is str else text.decode() for text in texts.flat]
        while ENDLESS_TEXT in texts:
            backend.checkpoint()
        return np.array([vector_of(text or " ") for text in texts], target.dtype)

    return backend.Function(embed, [TensorSpec("texts", source, element)], [target])


def rows():
    return _embedder([None], TensorSpec("vectors", [None, 3], "float32"))


def column():
    """Takes bytes in a column, and gives doubles of a width that it does not declare."""
    return _embedder([None, 1], TensorSpec("vectors", [None, None], "float64"), bytes)


def whole_numbers():
    return _embedder([None], TensorSpec("vectors", [None, 3], "int64"))


def table():
    return _embedder([None, 2], TensorSpec("vectors", [None, 3], "float32"))


def crooked():
    """Gives one vector however many texts it gets: the number that the first of them spells."""

    def embed(texts):
        try:
            return np.float32([[texts[0] or 0]])
        except ValueError:
            raise InvalidDataError("it takes numbers.") from None

    target = TensorSpec("vectors", [None, 1], "float32")
    return backend.Function(embed, [TensorSpec("texts", [None], str)], [target])
