"""Trained TFLite models against LiteRT's reference kernels, and against known answers."""

import functools

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from tests.support.real_models import LiteRT, shared_file
from tests.support.stateful_files import showing_variables
from tests.support.tflite_files import pack
from tests.workers.compute.models import Core, assert_close

FLOAT = {"resnet8_float": 1e-3, "vww_96_float": 1e-3, "mnist_lstm_float": 1e-3, "kws_hybrid": 2e-2}
POSE = "more_models/movenet_lightning_int8"
QUANTISED = ["ad01_int8", "kws_int8", "micro_speech_int8", "resnet8_int8", "vww_96_int8"]
QUANTISED += ["mobilenet_v1_025_128_uint8", "mobilenet_v2_224_uint8"]


def read(name):
    return shared_file(f"{name}.tflite" if "/" in name else f"models/{name}.tflite").read_bytes()


@functools.lru_cache(1)
def load(name):
    return Core(read(name))


def sample(spec, seed=0):
    """The portrait, turned by the seed, or for a model of sounds some noise."""
    shape = [size or 1 for size in spec.shape]
    if len(shape) == 4 and shape[3] == 3:
        picture = Image.open(shared_file("samples/grace_hopper.bmp")).convert("RGB")
        pixels = np.asarray(picture.rotate(37 * seed).resize(shape[2:0:-1], Image.BILINEAR), int)
        whole = spec.dtype.kind != "f"
        values = pixels[None] + np.iinfo(spec.dtype).min if whole else pixels[None] / 255
    else:
        values = np.random.default_rng(seed).standard_normal(shape)
        values = (values * 25 + spec.quant.zero_point).clip(-128, 127) if spec.quant else values
    return values.astype(spec.dtype)


def answers(name, seeds):
    """Ours, the reference kernels' and the default kernels', each for all the samples."""
    core = load(name)
    inputs = [sample(core.signature.inputs[0], seed) for seed in range(seeds)]
    engines = core, LiteRT(read(name)), LiteRT(read(name), reference=False)
    return [np.array([engine.run(x)[0] for x in inputs]) for engine in engines]


@pytest.mark.parametrize("name", FLOAT)
def test_floats_match_the_reference(name):
    ours, reference, _ = answers(name, 5)
    assert_close(ours, reference, FLOAT[name])


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_results_are_as_near_the_reference_as_litert_is(name):
    """On the plain sample, and at the worst of ten. A deep network turns one step into many."""
    ours, reference, default = (answer.reshape(10, -1).astype(int) for answer in answers(name, 10))
    gaps, allowed = (np.abs(other - reference).max(axis=1) for other in (ours, default))
    assert gaps[0] <= allowed[0] + 3 and gaps.max() <= allowed.max() + 3


def test_the_segmenter_differs_in_no_more_pixels_than_litert_does():
    """Its output is a class for each pixel, so there are no steps to count."""
    ours, reference, default = answers("deeplabv3_dm05_uint8", 1)
    assert (
        ours.dtype == reference.dtype and (ours != reference).sum() <= (default != reference).sum()
    )
    person = 15
    assert 0.3 < (ours == person).mean() < 0.8


@pytest.mark.parametrize("name", ["basic_pitch", "selfie_segmentation"])
def test_floats_match_the_default_kernels(name):
    core, theirs = load(f"more_models/{name}"), LiteRT(read(f"more_models/{name}"), reference=False)
    x = sample(core.signature.inputs[0])
    assert_close(core.run(x), theirs.run(x))


def test_the_pose_is_as_near_the_reference_as_literts_is():
    """Only the face and the shoulders are in the picture. The other points are anywhere."""
    ours, reference, default = (x[0, 0, 0, :7, :2] for x in answers(POSE, 1))
    assert abs(ours - reference).max() <= abs(default - reference).max() < 0.1


def test_each_operator_of_the_pose_estimator_is_within_a_step_of_the_reference():
    """The network turns one step into many, so each operator gets the reference's own operands."""
    model = schema.ModelT.InitFromPackedBuf(read(POSE))
    main, model.signatureDefs = model.subgraphs[0], None
    main.outputs = made = [index for operator in main.operators for index in operator.outputs]
    x = sample(load(POSE).signature.inputs[0])
    expected = LiteRT(pack(model)).run(x)
    twins = {index: len(main.tensors) + place for place, index in enumerate(made)}
    main.tensors += [main.tensors[index] for index in made]
    main.inputs = [*main.inputs, *twins.values()]
    for operator in main.operators:
        operator.inputs = [twins.get(index, index) for index in operator.inputs]
    results = Core(pack(model)).run(x, *expected)
    gaps = [abs(a.astype(float) - b).ravel() for a, b in zip(results, expected, strict=True)]
    assert np.concatenate(gaps).max() <= 1 and np.concatenate(gaps).mean() < 1e-4


def test_the_wake_word_models_state_after_a_step_is_literts():
    """From a fresh state its answer is always 0, so this looks at all that it assigns too."""
    file, names = showing_variables(read("more_models/wake_word_streaming_int8"))
    core = Core(file)
    for seed in range(3):
        x = sample(core.signature.inputs[0], seed)
        expected = LiteRT(file).run(x)
        assert_close(core.run(x), expected, 0)
        assert len(names) > 5 and all(state.std() > 1 for state in expected[1:])


def test_the_signature_is_literts():
    core, theirs = load("vww_96_int8"), LiteRT(read("vww_96_int8"))
    for (spec,), (detail,) in zip(core.signature, (theirs.inputs, theirs.outputs), strict=True):
        assert (spec.name, spec.dtype, spec.quant) == (
            detail["name"],
            detail["dtype"],
            detail["quantization"],
        )
        assert [size or -1 for size in spec.shape] == list(detail["shape_signature"])
    assert core.signature.inputs[0].layout == "NHWC"


def test_a_dynamic_batch_gives_each_sample_its_own_answer():
    core = load("resnet8_float")
    batch = np.concatenate([sample(core.signature.inputs[0], seed) for seed in range(3)])
    assert_close(core.run(batch)[0], [core.run(x[None])[0][0] for x in batch], 1e-5)


def test_mobilenet_sees_a_military_uniform():
    core = load("mobilenet_v2_224_uint8")
    assert core.run(sample(core.signature.inputs[0]))[0].argmax() == 653
    assert core.operators().count("IntegerConv") == 36
    assert not any("Quantise" in name for name in core.operators()), "each is fused"


def test_visual_wake_words_sees_a_person():
    core = load("vww_96_float")
    assert core.run(sample(core.signature.inputs[0]))[0][0, 1] == pytest.approx(0.89, abs=0.005)


@pytest.mark.parametrize("digit", range(10))
def test_the_lstm_reads_the_digit(digit):
    grey = Image.open(shared_file(f"samples/digit{digit}.png")).convert("L")
    assert (
        load("mnist_lstm_float").run(np.asarray(grey, np.float32)[None] / 255)[0].argmax() == digit
    )
