"""Model files as people have them: from exporters, optimisers, quantisers and model hubs."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.zoo import Inputs, is_chosen, speech
from benchmarks.zoo.exports import EXPORTS, Export, continuation
from tests.support import real_models

_SHARED = {"selfie_segmentation": "Selfie segmentation", "basic_pitch": "Basic Pitch"}
"""Of the other two in that folder, MoveNet is in the catalogue, and the wake word is tiny."""


class File(NamedTuple):
    short_name: str
    name: str
    read: Callable[[], bytes]
    requests: Callable[[], Iterator[Inputs]] | None = None
    """Yields each request's inputs. If it is ``None``, any of the declared shapes will do."""


def files(only: str = "") -> list[File]:
    """Return the files that have one of the comma-separated words of ``only`` in a name."""
    return [file for file in _files() if is_chosen(only, file.short_name, file.name)]


def _files() -> Iterator[File]:
    for export in EXPORTS:
        read = partial(_read, export)
        yield File(export.short_name, export.name, read, partial(_repeat, export.inputs))
        if export.short_name == "smollm_token":
            yield File("smollm_decoding", "SmolLM2, a growing cache", read, _decoding)
    yield File("piper", "piper, 24 phonemes", speech.piper, partial(_repeat, speech.piper_inputs))
    for short_name, lengths in (("piper_phrases", range(5, 30)), ("piper_lengths", range(30, 120))):
        name = f"piper, new lengths of {lengths[0]} to {lengths[-1]}"
        yield File(short_name, name, speech.piper, partial(_new, speech.piper_inputs, lengths))
    voice = partial(_repeat, speech.kokoro_inputs)
    sentences = partial(_new, speech.kokoro_inputs, range(10, 40))
    for short_name, name in (("kokoro", "Kokoro"), ("kokoro_int8", "Kokoro int8")):
        read = partial(speech.kokoro, quantised=short_name.endswith("int8"))
        yield File(short_name, f"{name}, 12 phonemes", read, voice)
        yield File(f"{short_name}_lengths", f"{name}, new lengths", read, sentences)
    for stem, name in _SHARED.items():
        if (path := real_models.SHARED_DATA / f"more_models/{stem}.tflite").exists():
            yield File(stem, name, path.read_bytes)


def _read(export: Export) -> bytes:
    return export.path().read_bytes()


def _repeat(inputs: Callable[[], Inputs]) -> Iterator[Inputs]:
    return itertools.repeat(inputs())


def _decoding() -> Iterator[Inputs]:
    return (continuation(1, past) for past in itertools.count(64))


def _new(inputs: Callable[[int], Inputs], lengths: range) -> Iterator[Inputs]:
    """Yield a sentence of each of these numbers of phonemes, in no order."""
    return map(inputs, random.Random(0).sample(lengths, len(lengths)))
