"""Fresh exports and onnxruntime's rewrites of them, on the core, against onnxruntime."""

import numpy as np
import onnx
import pytest
from transformers import AutoTokenizer

from benchmarks.applications.tokens import Decoder
from benchmarks.zoo.exporters import LANGUAGE_MODEL
from benchmarks.zoo.exports import EXPORTS, continuation, noise, text
from tests.support.real_models import minilm, onnxruntime_session
from tests.workers.compute.models import assert_close

pytestmark = pytest.mark.timeout(1800)  # The first test of a file exports it, which takes minutes.

TOLERANCE = 1e-4
ROUNDS_TO_BYTES = "static", "dynamic"
OTHER_INPUTS = {
    "reranker": lambda: [text(1), text(2, 2), text(37, 5), text(512, 2)],
    "minilm": lambda: [text(1), text(2, 2), text(37, 5), text(512, 2)],
    "dinov2": lambda: [noise("pixel_values", 3, 3, 224, 224)],
    "whisper": lambda: [noise("input_features", 2, 80, 3000)],
    "smollm": lambda: [continuation(*sizes) for sizes in [(1, 0), (9, 0, 3), (2, 7, 2), (1, 700)]],
}


def chosen(condition):
    exports = [export for export in EXPORTS if condition(export.short_name)]
    return pytest.mark.parametrize("export", exports, ids=lambda export: export.short_name)


def requests(export):
    return [export.inputs(), *OTHER_INPUTS[export.short_name.split("_")[0]]()]


def run(model, inputs):
    result = model.run(inputs, timeout_ms=None)
    return [result[spec.name] for spec in model.outputs]


def distance(result, expected):
    assert result.shape == expected.shape
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@chosen(lambda name: not name.endswith(ROUNDS_TO_BYTES))
def test_outputs(client, export):
    session = onnxruntime_session(export.path())
    with client.load(export.path(), device="core", timeout_ms=None) as model:
        for inputs in requests(export):
            assert_close(run(model, inputs), session.run(None, inputs), TOLERANCE)


@chosen(lambda name: name.endswith(ROUNDS_TO_BYTES))
def test_outputs_of_a_model_that_rounds_to_bytes(client, export):
    """One rounding that goes the other way changes many later ones, so no two engines agree.

    The measure is therefore how far onnxruntime's own result is from that of the float model.
    """
    session, original = onnxruntime_session(export.path()), onnxruntime_session(minilm())
    with client.load(export.path(), device="core", timeout_ms=None) as model:
        for inputs in requests(export):
            (ours,), (theirs,) = run(model, inputs), session.run(None, inputs)
            (exact,) = original.run(None, inputs)
            assert distance(ours, exact) <= 1.15 * distance(theirs, exact)


@chosen(lambda name: name.endswith(ROUNDS_TO_BYTES))
def test_first_layer_of_a_model_that_rounds_to_bytes(client, export):
    """Up to the first GELU, few roundings have had the chance to differ."""
    proto, inputs = onnx.load(export.path()), export.inputs()
    gelu = next(node for node in proto.graph.node if node.op_type.endswith(("Erf", "Gelu")))
    proto.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info(gelu.input[0]))
    (theirs,) = onnxruntime_session(proto.SerializeToString(), optimise=False).run(None, inputs)
    with client.load(proto.SerializeToString(), device="core", timeout_ms=None) as model:
        assert distance(run(model, inputs)[0], theirs) < 0.01


def decode(step, prompts, count):
    """Yield the outputs of each step of greedy decoding, which feeds a model its own cache."""
    longest = max(map(len, prompts))
    ids = np.array([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = (ids > 0).astype(np.int64)
    cache = {k: v for k, v in continuation(1, 0, len(ids)).items() if k.startswith("past")}
    for _ in range(count):
        places = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        outputs = step({"input_ids": ids, "attention_mask": mask, "position_ids": places, **cache})
        yield outputs
        ids, cache = outputs[0][:, -1:].argmax(2), dict(zip(cache, outputs[1:], strict=True))
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)


@chosen(lambda name: name.startswith(("smollm_token", "smollm_4bit")))
def test_decoding(client, export):
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    session = onnxruntime_session(export.path())
    texts = "The capital of France is", "One, two, three, four, five, six,"
    prompts = [tokenizer.encode(prompt) for prompt in texts]
    with client.load(export.path(), device="core", timeout_ms=None) as model:
        ours = list(decode(lambda inputs: run(model, inputs), prompts, 24))
    theirs = decode(lambda inputs: session.run(None, inputs), prompts, 24)
    for results, expected in zip(ours, theirs, strict=True):
        assert_close(results, expected, TOLERANCE)
    tokens = np.stack([logits[:, -1].argmax(1) for logits, *_ in ours], 1).tolist()
    assert "Paris" in tokenizer.decode(tokens[0])
    assert "seven" in tokenizer.decode(tokens[1])


@chosen(lambda name: name.startswith(("smollm_token", "smollm_4bit")))
def test_a_session_gives_the_same_tokens(client, export):
    """The longer cache would not fit the arena."""
    decoder = Decoder(export.path(), [4, 1000])
    in_process = decoder.in_process(threads=1)
    for device in ("core", "onnxruntime"):
        with client.load(export.path(), device=device, timeout_ms=None) as model:
            for length in decoder.caches:
                with decoder.session(model, length) as session:
                    ours, theirs = decoder.text(session, length), in_process(length)
                    for _ in range(24):
                        ours(), theirs()
                assert ours.tokens == theirs.tokens
