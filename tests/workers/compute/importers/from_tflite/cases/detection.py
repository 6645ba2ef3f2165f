"""The operators that choose boxes, and the custom ones for sound."""

import numpy as np

from tests.support.tflite_files import given, result, stored
from tests.workers.compute.importers.from_tflite.cases.base import (
    case,
)
from tests.workers.compute.models import integers, noise


def box_cases():
    corners = np.random.default_rng(0).random((40, 2), np.float32)
    boxes = given(np.hstack([corners, corners + 0.2 + abs(noise(40, 2)) / 4]))
    scores, index = given(abs(noise(40))), result(np.int32)
    for most in (6, 30):
        limits = most, np.array(0.3, "f"), np.array(0.4, "f")
        yield case("NON_MAX_SUPPRESSION_V4", boxes, scores, *limits, to=[index, index])
        for sigma in (0, 0.5):
            operands = boxes, scores, *limits, np.array(sigma, "f")
            yield case("NON_MAX_SUPPRESSION_V5", *operands, to=[index, result(), index])


def post_process(*, quantised=False, **fields):
    """Forty anchors, with three classes and a background."""
    chance = np.random.default_rng(0)
    anchors = np.hstack([chance.random((40, 2)), 0.3 + chance.random((40, 2)) / 4]).astype("f")
    operands = [given(noise(1, 40, 4)), given(chance.random((1, 40, 4), np.float32)), anchors]
    if quantised:
        scores = chance.permutation(256)[:160].astype(np.uint8).reshape(1, 40, 4)
        operands = [given(integers(np.uint8, 1, 40, 4), (0.02, 128)), given(scores, (1 / 256, 0))]
        operands.append(stored((anchors * 255).astype(np.uint8), (1 / 255, 0)))
    options = {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_iou_threshold": 0.3, "nms_score_threshold": 0.5}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    name = "TFLite_Detection_PostProcess"
    return case("CUSTOM", *operands, to=[result()] * 4, options=name, **options | fields)


def sound_cases():
    for size, squared, samples in ((16, False, 70), (20, True, 70), (16, False, 16)):
        fields = {"window_size": size, "stride": 7, "magnitude_squared": squared}
        yield case("CUSTOM", given(noise(samples, 2)), options="AudioSpectrogram", **fields)
    fields = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000}
    fields |= {"filterbank_channel_count": 40, "dct_coefficient_count": 13}
    yield case("CUSTOM", given(noise(2, 3, 257) ** 2), [16000], options="Mfcc", **fields)


CASES = [*box_cases(), *sound_cases(), post_process(), post_process(quantised=True)]
CASES += [post_process(use_regular_nms=True, detections_per_class=each) for each in (3, 100)]
