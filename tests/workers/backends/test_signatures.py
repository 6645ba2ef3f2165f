"""``load(signature=)`` runs any signature of a TFLite file, on every device."""

import json
import random

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import trilane
import trilane.aio
from tests.support import devices, models
from tests.support.signatures import FEEDS, check, several
from tests.support.tflite_files import pack
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.test_damage import with_other_bytes
from trilane import InvalidArgumentError, InvalidModelError
from trilane.cli import main
from trilane.workers.compute.importers.from_tflite.signatures import put_first

SETTINGS = devices.installing("add")
FILE = pack(several())

on_both = pytest.mark.parametrize("device", ["core", "litert"])


@on_both
def test_each_signature_is_a_model_of_its_own(client, device):
    loaded = {name: client.load(FILE, device=device, signature=name) for name in FEEDS}
    for name, model in [*loaded.items()] * 2:
        check(model, name)
    check(client.load(FILE, device=device), "encode")
    before = len(client.stats()["models"])
    check(again := client.load(FILE, device=device, signature="decode"), "decode")
    assert len(client.stats()["models"]) == before and again.device == device


def test_a_large_file_is_looked_up_by_its_signature_and_stays_as_it_is(client, tmp_path):
    (path := tmp_path / "large.tflite").write_bytes(padded := FILE + bytes(2**23))
    loaded = [(client.load(path, signature=name), name) for name in [*FEEDS] * 2]
    for model, name in loaded:
        check(model, name)
    assert path.read_bytes() == padded


async def test_the_signature_outlives_a_restart(serve):
    daemon = serve()
    async with trilane.aio.connect(daemon.address) as client:
        model = await client.load(FILE, signature="decode", timeout_ms=None)
        before = await model.run(FEEDS["decode"])
        daemon.kill()
        daemon.start()
        np.testing.assert_array_equal((await model.run(FEEDS["decode"]))["decode_0"], before[0])


def test_the_first_subgraphs_order_of_nodes_does_not_bind_another(client):
    """The metadata has a version, a count of subgraphs, and a list of edges for each.

    This one's only edge puts node 5 before node 0, and stores their numbers doubled.
    """
    model = several()
    count = len(model.subgraphs)
    model.buffers.append(schema.BufferT(np.uint8([1, count, 1, 2 * 5, 0, *[0] * (count - 1)])))
    model.metadata = [schema.MetadataT("model_control_dependencies", len(model.buffers) - 1)]
    check(client.load(pack(model), device="litert", signature="decode"), "decode")


@pytest.mark.parametrize(
    ("source", "name", "reason"),
    [
        (FILE, "prefill", "no signature 'prefill', only 'decode', 'serving_default', 'encode'"),
        (FILE, "", "no signature '', only"),
        (FILE, 1, "signature must be a name such as"),
        (programs.streaming(), "decode", "no signature 'decode', nor any other"),
        (models.add(), "decode", "no TFLite file"),
        (b"", "decode", "no TFLite file"),
    ],
    ids=["unknown", "empty", "number", "none", "onnx", "no model"],
)
def test_a_signature_that_is_not_there_is_refused(client, source, name, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        client.load(source, signature=name)


@on_both
def test_a_signature_that_calls_the_first_subgraph_is_refused(client, device):
    model = several()
    model.subgraphs[1].operators[-1].builtinOptions.thenSubgraphIndex = 0
    with pytest.raises(InvalidModelError, match="call themselves"):
        client.load(pack(model), device=device, signature="decode")


def test_choosing_within_a_damaged_file_gives_only_our_errors():
    chance, codes = random.Random(0), set()
    for _ in range(1500):
        try:
            put_first(memoryview(bytearray(with_other_bytes(FILE, chance))), "decode")
        except trilane.TrilaneError as error:
            codes.add(error.code)
    assert codes == {InvalidArgumentError.code, InvalidModelError.code}


def test_the_commands_take_a_signature(client, capsys, tmp_path):
    def command(*arguments, status=0):
        assert main([*map(str, arguments), "--signature", "decode"]) == status
        return capsys.readouterr()[bool(status)]

    (path := tmp_path / "several.tflite").write_bytes(FILE)
    report = json.loads(command("inspect", path, "--json"))
    assert report["signatures"] == [*FEEDS] and "IF" in report["operators"]
    assert [spec["aliases"] for spec in report["inputs"]] == [["token"], ["is_last"]]
    assert "serving_default" in command("inspect", path)
    command("compile", path, "-o", tmp_path / "decode.tvn")
    check(client.load(tmp_path / "decode.tvn"), "decode")
    address = "--address", client.address
    assert len(json.loads(command("run", path, *address, "--json"))["outputs"]) == 2
    command("loadgen", path, *address, "--seconds", 0.1, "--input", "token=2,3")
    assert "a signature needs a file" in command("run", "add", *address, status=1)
