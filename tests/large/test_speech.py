"""piper and Kokoro run on the core, and make the sound that onnxruntime makes.

Kokoro's waveform cannot be compared from end to end. The model sums its pitch into phases of
thousands of radians, and then takes the angles of spectra that are nearly 0, so onnxruntime's own
waveform changes by half with the level of optimisation. In the quantised file, a rounding that
falls the other way grows likewise. So the graph is cut at those places, and each part is compared
on the values that onnxruntime gave it.
"""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.zoo import speech
from tests.support.real_models import onnxruntime_session
from tests.workers.compute.models import Core

GENERATOR = "/decoder/decoder/generator/"
PITCH, SOURCE = "/decoder/decoder/Unsqueeze_output_0", GENERATOR + "m_source/l_tanh/Tanh_output_0"
SPECTRUM = GENERATOR + "STFT_output_0"


@pytest.fixture(scope="module")
def client(shared_daemon):
    with shared_daemon.connect() as client:
        yield client


def test_piper_says_sentences_of_any_length(client):
    """The difference is 60 dB below the sound. onnxruntime differs from itself at 80 dB."""
    session = onnxruntime_session(source := speech.piper())
    with client.load(source, timeout_ms=None) as model:
        assert model.device == "core"
        for phonemes in (24, 1, 25, 3, 160, 24):  # The tensors of the longest exceed the arena.
            inputs = speech.piper_inputs(phonemes)
            (sound,), (expected,) = model.run(inputs, timeout_ms=None), session.run(None, inputs)
            assert sound.shape == expected.shape
            assert np.linalg.norm(sound - expected) < 1e-3 * np.linalg.norm(expected)


def test_piper_with_noise_varies_and_is_as_loud():
    source, inputs = speech.piper(), speech.piper_inputs(60, noise=True)
    core, (expected,) = Core(source), onnxruntime_session(source).run(None, inputs)
    first, second = (core.run(*inputs.values())[0] for _ in range(2))
    assert not np.array_equal(first, second)
    assert first.size == pytest.approx(expected.size, rel=0.3)
    assert first.std() == pytest.approx(expected.std(), rel=0.5)


def test_kokoro_says_sentences_of_the_same_length(client):
    session = onnxruntime_session(source := speech.kokoro())
    with client.load(source, timeout_ms=None) as model:
        assert model.device == "core"
        for phonemes in (5, 9):
            inputs = speech.kokoro_inputs(phonemes)
            (sound,), (expected,) = model.run(inputs, timeout_ms=None), session.run(None, inputs)
            assert sound.shape == expected.shape
            assert np.median(abs(sound)) == pytest.approx(np.median(abs(expected)), rel=0.2)


def test_quantised_kokoro_says_sentences_of_about_the_same_length(client):
    """Weights that differ by two millionths change onnxruntime's own length by up to 8%."""
    source, inputs = speech.kokoro(quantised=True), speech.kokoro_inputs(8)
    (expected,) = onnxruntime_session(source).run(None, inputs)
    with client.load(source, timeout_ms=None) as model:
        assert model.device == "core"
        (sound,) = model.run(inputs, timeout_ms=None)
        assert sound.size == pytest.approx(expected.size, rel=0.15)
        assert np.isfinite(sound).all()


def exact_session(model):
    """A session whose integer products do not saturate, as on AVX2 they otherwise do."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def compare_in_parts(model, cuts, inputs):
    """Give the largest error of each output and cut tensor, as a share of its largest value."""
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, cuts))
    names = [output.name for output in model.graph.output]
    expected = dict(zip(names, exact_session(model).run(None, inputs), strict=True))
    for node in model.graph.node:
        node.input[:] = [f"given {name}" if name in cuts else name for name in node.input]
    for name in cuts:
        spec = f"given {name}", onnx.TensorProto.FLOAT, expected[name].shape
        model.graph.input.append(onnx.helper.make_tensor_value_info(*spec))
    results = Core(model.SerializeToString()).run(*inputs.values(), *map(expected.get, cuts))
    return {
        name: abs(result - wanted).max() / abs(wanted).max()
        for result, (name, wanted) in zip(results, expected.items(), strict=True)
    }


@pytest.mark.parametrize("quantised", [False, True], ids=["float", "quantised"])
def test_each_part_of_kokoro_matches(quantised):
    model = onnx.load_from_string(speech.kokoro(quantised=quantised))
    rounded = [node.input[0] for node in model.graph.node if "DynamicQuantize" in node.op_type]
    cuts = list(dict.fromkeys([PITCH, SOURCE, SPECTRUM, *rounded]))
    errors = compare_in_parts(model, cuts, speech.kokoro_inputs(8))
    assert not {name: error for name, error in errors.items() if not error < 1e-3}
