"""Trained models against onnxruntime, and against known answers."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from tests.support import real_models
from tests.support.real_models import onnxruntime_session, shared_file
from tests.workers.compute.models import Core, assert_close, noise, run_session
from trilane.cli import architectures
from trilane.runtime.errors import InvalidDataError

TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def minilm():
    return Core(real_models.minilm().read_bytes())


@pytest.fixture(scope="module")
def minilm_session():
    return onnxruntime_session(real_models.minilm())


def tokens(batch, length):
    """The first row is full, and the others end in padding."""
    random = np.random.default_rng([batch, length])
    lengths = np.append(length, random.integers(1, length + 1, batch))[:batch]
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return random.integers(1, 30522, mask.shape) * mask, mask, random.integers(0, 2, mask.shape)


def portrait(width, height):
    picture = Image.open(shared_file("samples/grace_hopper.bmp")).convert("RGB")
    pixels = np.asarray(picture.resize((width, height)), np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 128 - 1)


def compare(model, *inputs):
    core = Core(model)
    assert_close(core.run(*inputs), run_session(onnxruntime_session(model), *inputs), TOLERANCE)
    return core


@pytest.mark.download
def test_resnet18():
    core = compare(real_models.resnet18(), noise(1, 3, 224, 224))
    assert core.signature.inputs[0].layout == "NCHW"
    assert core.signature.outputs[0].shape == (1, 1000)
    assert not {"Add", "Mul"} & set(core.operators())


@pytest.mark.parametrize("build", [architectures.resnet18, architectures.resnet50])
def test_seeded_architectures_are_well_scaled(build):
    image = noise(2, 3, 96, 96)
    (logits,) = compare(build(batch=2, size=96), image).run(image)
    assert 0.1 < logits.std() < 100


def test_ultraface_finds_the_face():
    image = portrait(320, 240)
    core = compare(shared_file("models/ultraface_rfb_320.onnx").read_bytes(), image)
    assert core.run(image)[0][0, :, 1].max() > 0.9
    assert [spec.shape for spec in core.signature.outputs] == [(1, 4420, 2), (1, 4420, 4)]
    assert core.operators().count("Transpose") == 1


@pytest.mark.parametrize("digit", range(10))
def test_mnist_reads_the_digit(digit):
    grey = Image.open(shared_file(f"samples/digit{digit}.png")).convert("L")
    image = np.asarray(grey, np.float32)[None, None] / 255
    core = compare(shared_file("models/mnist.onnx").read_bytes(), image)
    assert core.run(image)[0].argmax() == digit


@pytest.mark.parametrize(
    ("batch", "length"),
    [(1, 1), (1, 2), (7, 3), (12, 12), (2, 32), (3, 77), (1, 128), (2, 257), (2, 512), (40, 9)],
)
@pytest.mark.download
def test_minilm(minilm, minilm_session, batch, length):
    inputs = tokens(batch, length)
    assert_close(minilm.run(*inputs), run_session(minilm_session, *inputs), TOLERANCE)


@pytest.mark.download
def test_minilm_with_a_row_that_is_all_padding(minilm, minilm_session):
    ids, mask, kinds = tokens(2, 10)
    mask[1] = 0
    expected = run_session(minilm_session, ids, mask, kinds)
    assert_close(minilm.run(ids, mask, kinds), expected, TOLERANCE)


@pytest.mark.download
def test_minilm_is_fused_and_no_larger_than_its_file(minilm):
    assert minilm.signature.outputs[0].shape == (None, None, 384)
    assert minilm.operators().count("FusedAttention") == 6
    assert not {"Transpose", "Concat", "Erf", "ReduceMean", "MatMul"} & set(minilm.operators())
    assert len(minilm.image) < 1.05 * real_models.minilm().stat().st_size


@pytest.mark.download
def test_minilm_takes_an_empty_batch(minilm):
    assert minilm.run(*tokens(0, 5))[0].shape == (0, 5, 384)


@pytest.mark.download
def test_minilm_broadcasts_one_mask_as_onnxruntime_does(minilm, minilm_session):
    ids, mask, kinds = tokens(2, 8)
    inputs = ids, mask[:1], kinds
    assert_close(minilm.run(*inputs), run_session(minilm_session, *inputs), TOLERANCE)


@pytest.mark.download
def test_minilm_names_what_is_wrong_with_its_inputs(minilm):
    ids, mask, kinds = tokens(3, 8)
    with pytest.raises(InvalidDataError, match=r"'attention_mask' of shape \(2, 8\)"):
        minilm.run(ids, mask[:2], kinds)
    with pytest.raises(InvalidDataError, match=r"index 30522, out of range.*'input_ids'"):
        minilm.run(np.full_like(ids, 30522), mask, kinds)
    with pytest.raises(InvalidDataError, match=r"\(1, 513, 384\) and \(1, 512, 384\)"):
        minilm.run(*tokens(1, 513))


@pytest.mark.download
def test_quantised_minilm_gives_onnxruntimes_embeddings():
    path = real_models.minilm(quantised=True)
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    core, session = Core(path.read_bytes()), onnxruntime_session(path)
    for text in ("A dog.", "The plumber comes every October to check the heating. " * 6):
        ids = np.array([[token for token in tokenizer.compile().encode(text).ids if token]])
        inputs = ids, np.ones_like(ids), np.zeros_like(ids)
        ours, theirs = (y[0][0].mean(0) for y in (core.run(*inputs), run_session(session, *inputs)))
        assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.99
