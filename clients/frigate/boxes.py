"""Decoding a detector's outputs into Frigate's rows.

A row is (class, score, top, left, bottom, right), with the sides as fractions of the picture.
The rows are in the order of falling score, since Frigate stops at the first one that is too low.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trilane.clients.frigate.messages import MAX_DETECTIONS
from trilane.runtime.errors import InvalidDataError, NotSupportedError
from trilane.runtime.tensors import Array, TensorSpec

# These are the thresholds of Frigate's own detectors.
_MIN_SCORE = 0.4
_MAX_OVERLAP = 0.4

_MAX_SCORE = 1.01  # Quantisation may put a score a little over 1.
_MAX_FRACTION = 2  # A box may reach past the picture's edge.


class _Form(NamedTuple):
    setting: str
    """Its ``model_type`` in Frigate's config."""
    outputs: int
    decode: Callable[[list[Array], int, int], Array]


class Decoder:
    """Decodes a model's outputs as one of Frigate's types. Making it refuses the other types."""

    def __init__(self, model_type: str, outputs: Sequence[TensorSpec]) -> None:
        if model_type not in _FORMS:
            raise NotSupportedError(
                f"the model type {model_type!r:.60} is not supported. Frigate's `model_type` must "
                f"be {' or '.join(f'`{form.setting}`' for form in _FORMS.values())}."
            )
        self._form, self._outputs = _FORMS[model_type], outputs
        if len(outputs) != self._form.outputs:
            remedies = [
                f"Under `model` in Frigate's config, set `model_type: {form.setting}`."
                for form in _FORMS.values()
                if form.outputs == len(outputs)
            ] or ["Export the model with its boxes decoded, in that form."]
            raise NotSupportedError(
                f"`{self._form.setting}` is supported for models whose number of outputs is "
                f"{self._form.outputs}, and this model has {len(outputs)}. {remedies[0]}"
            )

    def decode(self, outputs: Sequence[Array], height: int, width: int) -> Array:
        """Return up to ``MAX_DETECTIONS`` rows, for a picture of this size."""
        with np.errstate(all="ignore"):  # Rows that are not finite are left out.
            reals = [_real(*pair) for pair in zip(outputs, self._outputs, strict=True)]
            return self._form.decode(reals, height, width)[:MAX_DETECTIONS]


def _real(stored: Array, spec: TensorSpec) -> Array:
    values = stored.astype(np.float32, copy=False)
    return (values - spec.quant.zero_point) * spec.quant.scale if spec.quant else values


def _ssd(outputs: list[Array], _height: int, _width: int) -> Array:
    """Read the outputs of TFLite's detection post-processing, which has suppressed overlaps.

    TensorFlow 1 exports boxes, classes, scores and count; TensorFlow 2 exports scores, boxes, count
    and classes. Converters make further orders, in which only classes are whole numbers.
    """
    count, first, second, boxes = sorted(outputs, key=lambda x: (x.size, x.ndim))
    fits = count.size == 1 and boxes.shape[-1:] == (4,)
    if not (fits and boxes.size == 4 * first.size == 4 * second.size):
        raise _not_of_form("ssd", "boxes, classes, scores and their count", outputs)
    used = int(np.nan_to_num(count).clip(0, first.size).round().item())
    first, second = first.ravel()[:used], second.ravel()[:used]
    classes, scores = (first, second) if outputs[0] is boxes else (second, first)
    if (classes % 1).any() and not (scores % 1).any():
        classes, scores = scores, classes
    rows = np.column_stack([classes.round(), scores, boxes.reshape(-1, 4)[:used]])
    return _best_first(rows[scores >= _MIN_SCORE])


def _yolo(outputs: list[Array], height: int, width: int) -> Array:
    """Read one output, which has each box's centre, width and height, and then its classes' scores.

    The boxes are in pixels, or else all in fractions, as a quantised model needs them to be.
    """
    boxes, scores, best = _yolo_columns(outputs[0])
    in_pixels = (np.isfinite(boxes) & (boxes > _MAX_FRACTION)).any()
    likely = best > _MIN_SCORE
    x, y, w, h = (boxes[likely] / ((width, height) * 2 if in_pixels else 1)).T
    sides = y - h / 2, x - w / 2, y + h / 2, x + w / 2
    rows = np.column_stack([scores[likely].argmax(1), best[likely], *sides])
    return _without_overlaps(_best_first(rows))


def _yolo_columns(output: Array) -> tuple[Array, Array, Array]:
    """Return the boxes, their scores and their best scores, whichever axis has the boxes.

    That is the longer axis, unless only the other one gives scores of at most 1.
    """
    if output.ndim >= 2 and set(output.shape[:-2]) <= {1}:
        table: Array = output.reshape(output.shape[-2:])
        for rows in sorted((table, table.T), key=len, reverse=True):
            if rows.shape[-1] > 4:
                best = rows[:, 4:].max(1)
                if not (np.isfinite(best) & (best > _MAX_SCORE)).any():
                    return rows[:, :4], rows[:, 4:], best
    raise _not_of_form("yolo-generic", "(1, 4 + classes, boxes), with scores up to 1", [output])


def _best_first(rows: Array) -> Array:
    finite: Array = rows[np.isfinite(rows).all(1)]
    return finite[np.argsort(-finite[:, 1], kind="stable")]


def _without_overlaps(rows: Array) -> Array:
    """Keep each box that overlaps no better one that was kept, whatever their classes."""
    starts, ends = rows[:, 2:4].T, rows[:, 4:].T
    areas = (ends - starts).prod(0)
    kept: list[int] = []
    left = np.ones(len(rows), bool)
    while len(kept) < MAX_DETECTIONS and left.any():
        kept.append(best := int(left.argmax()))
        spans = np.minimum(ends, ends[:, [best]]) - np.maximum(starts, starts[:, [best]])
        shared = spans.clip(0).prod(0)
        left[shared / (areas + areas[best] - shared) > _MAX_OVERLAP] = left[best] = False
    return rows[kept]


def _not_of_form(setting: str, expected: str, outputs: Sequence[Array]) -> InvalidDataError:
    shapes = ", ".join(str(output.shape) for output in outputs)
    return InvalidDataError(
        f"`model_type: {setting}` needs {expected}, and the model's {shapes} is not that."
    )


_FORMS = {"ssd": _Form("ssd", 4, _ssd), "yologeneric": _Form("yolo-generic", 1, _yolo)}
"""By their names in a frame's header."""
