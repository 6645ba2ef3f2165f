"""What LiteRT runs, the device "litert" runs, and it looks the same on the core."""

from importlib.metadata import version

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import trilane
from tests.support.real_models import LiteRT, shared_file
from tests.support.tflite_files import Writer, given, one_operator, pack, result, stored
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.cases.base import FIELDS
from tests.workers.compute.importers.from_tflite.cases.recurrent import STEPWISE
from tests.workers.compute.models import assert_close, noise
from trilane.cli.inputs import random_inputs

on_both = pytest.mark.parametrize("device", ["core", "litert"])
STRING, RESOURCE = schema.TensorType.STRING, schema.TensorType.RESOURCE


@pytest.mark.parametrize(
    "name",
    ["basic_pitch", "movenet_lightning_int8", "selfie_segmentation", "wake_word_streaming_int8"],
)
def test_real_files_go_to_the_core_and_run_on_litert_too(client, name):
    path = shared_file(f"more_models/{name}.tflite")
    core, model = client.load(path, warm=[]), client.load(path, device="litert", timeout_ms=None)
    assert core.device == "core"
    assert (model.inputs, model.outputs) == (core.inputs, core.outputs)
    inputs = random_inputs(model.inputs)
    expected = LiteRT(path.read_bytes(), reference=False).run(*inputs.values())
    for _ in range(2):
        assert_close(model.run(inputs), expected, 0)


def signature(key, subgraph, inputs, outputs):
    sides = ([schema.TensorMapT(*pair) for pair in side.items()] for side in (inputs, outputs))
    return schema.SignatureDefT(*sides, key, subgraph)


@on_both
def test_of_several_signatures_the_first_subgraphs_give_aliases(client, device):
    """The other subgraph has an operator that the core lacks."""
    w = Writer()
    a, b = w.input(noise(3)), w.input(noise(3, seed=1))
    w.build(w.SUB(a, b), w.NEG(a))
    other = w.subgraph(lambda x: [w.DILATE(x, [2], np.float32([0]))], a)
    w.model.signatureDefs = [
        signature("spread", other, {"x": 0}, {"gaps": 3}),
        signature("serving_default", 0, {"right": 1, "left": 0}, {"minus": 3, "less": 2}),
    ]
    model = client.load(pack(w.model), device=device)
    assert [(spec.name, spec.aliases) for spec in model.inputs + model.outputs] == [
        ("input0", ("left",)),
        ("input1", ("right",)),
        ("tensor3", ("less",)),
        ("tensor4", ("minus",)),
    ]
    feed = dict(zip(("left", "right"), w.inputs, strict=True))
    expected = Interpreter(model_content=pack(w.model)).get_signature_runner("serving_default")(
        **feed
    )
    results = model.run(feed)
    assert_close([results[name] for name in expected], expected.values(), 0)


def test_litert_resizes_the_fixed_inputs_of_a_signature(client):
    w = Writer()
    window = {"options": "Conv2D", "padding": 1, "strideH": 1, "strideW": 1}
    w.build(w.CONV_2D(w.input(noise(1, 4, 4, 2)), noise(2, 3, 3, 2), noise(2), **window))
    w.model.signatureDefs = [signature("serving_default", 0, {"image": 0}, {"features": 3})]
    model = client.load(source := pack(w.model), device="litert", timeout_ms=None)
    runner = Interpreter(model_content=source).get_signature_runner()
    assert model.inputs[0].shape == (1, 4, 4, 2)
    for x in (noise(3, 4, 4, 2), noise(1, 4, 4, 2), noise(1, 40, 3, 2)):
        assert_close(model.run(x), runner(image=x).values(), 0)
    with pytest.raises(trilane.InvalidDataError, match=r"made for the shapes \[\(1, 4, 4, 2\)\]"):
        model.run(noise(1, 4, 4, 3))
    with pytest.raises(trilane.InvalidDataError, match="Add the batch axis"):
        model.run(noise(4, 4, 2))
    with pytest.raises(trilane.InvalidDataError, match="load it with device='litert'"):
        client.load(source, device="core").run(noise(3, 4, 4, 2))


@on_both
def test_a_dynamic_size_that_the_file_stores_as_1_need_not_work(client, device):
    w = Writer()
    x = w.input(noise(1, 1, 1, 2), shapeSignature=[1, 1, -1, 2])
    window = {"options": "Conv2D", "padding": 1, "strideH": 1, "strideW": 1}
    y = w.CONV_2D(x, noise(2, 1, 16, 2), noise(2), **window)
    source = w.build(
        w.MAX_POOL_2D(y, **window | {"options": "Pool2D"}, filterHeight=1, filterWidth=2)
    )
    model = client.load(source, device=device)
    assert model.inputs[0].shape == model.outputs[0].shape == (1, 1, None, 2)
    for length in (40, 17):
        x = noise(1, 1, length, 2)
        assert_close(model.run(x), LiteRT(source, like=[x]).run(x), 1e-5)
        if device == "litert" and version("ai-edge-litert").startswith("2.1."):
            continue  # That release crashes on an input that is too short.
        with pytest.raises(trilane.InvalidDataError):
            model.run(noise(1, 1, 1, 2))


@on_both
def test_no_request_sees_anothers_variables(client, device):
    model = client.load(programs.streaming(), device=device)
    for x in (noise(2, 3), noise(2, 3, seed=1), noise(2, 3)):
        assert_close(model.run(x), LiteRT(programs.streaming()).run(x), 0)


@pytest.mark.parametrize(FIELDS, STEPWISE)
def test_a_single_step_takes_and_returns_its_state_as_on_the_core(
    client, name, operands, to, options, fields
):
    file, (x,) = one_operator(name, operands, to, options, **fields)
    model, core = (client.load(pack(file), device=device) for device in ("litert", "core"))
    assert (model.inputs, model.outputs) == (core.inputs, core.outputs)
    states = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs[1:]]
    for step in range(5):
        results = model.run(x + step / 3, *states)
        assert_close(results, core.run(x + step / 3, *states), 1e-5)
        states = list(results)[1:]


def words(*texts):
    """A constant of strings: their count, where each starts and the last ends, and the bytes."""
    offsets = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
    encoded = np.int32([len(texts), *offsets]).tobytes() + b"".join(texts)
    return stored(np.frombuffer(encoded, np.uint8), shape=[len(texts)], type=STRING)


def test_strings_go_through_a_hash_table(client):
    w, texts = Writer(), (b"no", b"", b"nul\0", "sí".encode())

    def table():
        types = {"keyDtype": STRING, "valueDtype": schema.TensorType.INT64}
        return w.HASHTABLE(to=[result(shape=[1], type=RESOURCE)], options="Hashtable", **types)

    fill = w.subgraph(lambda: w.HASHTABLE_IMPORT(table(), words(*texts), np.arange(4), to=[]))
    w.CALL_ONCE(to=[], options="CallOnce", initSubgraphIndex=fill)
    x = w.input([0], type=STRING, shapeSignature=[-1])
    ids = w.HASHTABLE_FIND(
        table(), x, np.int64([0]), to=[result(np.int64, shapeSignature=[-1], shape=[1])]
    )
    model = client.load(w.build(ids, w.GATHER(words(*texts), ids, to=[x], options="Gather")))
    assert (model.device, model.inputs[0].element) == ("litert", bytes)
    for asked, known in (([texts[3], b"what", b"", texts[2]], [3, 0, 1, 2]), ([b"no"], [0])):
        numbers, found = model.run(asked)
        assert (numbers.tolist(), found.tolist()) == (known, [texts[i] for i in known])


def test_a_lone_string_arrives_as_it_is(client):
    w = Writer()
    model = client.load(w.build(w.input(0, type=STRING)), timeout_ms=None)
    for text in (b"word", b"", b"nul\0"):
        assert model.run(text)[0].tolist() == text


def test_complex_numbers_go_in_and_come_out(client):
    z = np.complex64([3 + 4j, -1j])
    size = one_operator("COMPLEX_ABS", [given(z)])[0]
    assert client.load(pack(size), timeout_ms=None).run(z)[0].tolist() == [5, 1]
    cast = one_operator("CAST", [given(z.real)], [result(np.complex64)])[0]
    (answer,) = client.load(pack(cast), timeout_ms=None).run(z.real)
    np.testing.assert_array_equal(answer, np.complex64([3, 0]), strict=True)


def test_what_litert_cannot_run_is_refused_with_the_reason(client):
    for name, reason in (("Odd", "lacks that operator"), ("FlexReadFile", "can open files")):
        source = pack(one_operator("CUSTOM", [given(noise(2))], None, name)[0])
        with pytest.raises(trilane.NotSupportedError, match=f"'{name}': .*{reason}"):
            client.load(source, device="litert")
