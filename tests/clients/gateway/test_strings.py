"""BYTES, aliases and metadata, through the gateway."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.clients.gateway.test_gateway import ask, client_of, tensors
from tests.clients.models.test_notes import onnx_file
from tests.support import edge_models
from tests.support.gateway import gateway

SETTINGS = edge_models.installing("text", "blobs", "repeat", "conjugate")
WORDS = np.array([["", "a\0"], ["é😀", "x" * 70_000]], object)


@pytest.fixture(scope="module")
def process(shared_daemon, files):
    (files / "noted.onnx").write_bytes(onnx_file({"names": "{0: 'cat'}"}))
    with gateway(shared_daemon.address, model=[f"noted={files}/noted.onnx"]) as process:
        yield process


@pytest.fixture
def remote(process):
    with client_of(process) as remote:
        yield remote


@pytest.mark.parametrize("model", ["text", "blobs"])
@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_strings_cross_as_json_and_as_binary(remote, model, binary_in, binary_out):
    encoded = np.frompyfunc(str.encode, 1, 1)(WORDS)
    wanted = [triton.InferRequestedOutput("y", binary_out)]
    answer = remote.infer(model, tensors(binary_in, x=encoded), outputs=wanted).as_numpy("y")
    assert answer.tolist() == (encoded if binary_out else WORDS).tolist()


def test_bytes_that_are_no_text_need_binary_and_a_model_of_bytes(remote):
    inputs = tensors(x=np.array([b"\xff\0"], object))
    assert remote.infer("blobs", inputs).as_numpy("y").tolist() == [b"\xff\0"]
    with pytest.raises(InferenceServerException, match=r"400.*Ask for it with binary_data"):
        remote.infer("blobs", inputs, outputs=[triton.InferRequestedOutput("y", False)])
    with pytest.raises(InferenceServerException, match=r"400.*not UTF-8"):
        remote.infer("text", inputs)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (["a", 1], "has a int among"),
        (["a", "\ud800"], "lone surrogate"),
        (b"\1\0\0\0a", "are not 2 items"),
        (b"\0\0\0\0\xff\xff\xff\xffa", "are not 2 items"),
        (bytes(9), "are not 2 items"),
    ],
)
def test_malformed_strings_are_the_callers_fault(process, data, complaint):
    is_raw = isinstance(data, bytes)
    content = {"parameters": {"binary_data_size": len(data)}} if is_raw else {"data": data}
    head = json.dumps({"inputs": [{"name": "x", "datatype": "BYTES", "shape": [2], **content}]})
    body = head.encode() + (data if is_raw else b"")
    path = "/v2/models/text/infer"
    status, answer = ask(process, path, body, Inference_Header_Content_Length=len(head))
    assert status == 400 and complaint in answer["error"]


def test_aliases_select_tensors_and_are_described_with_the_metadata(process, remote):
    inputs = tensors(w=np.array([b"ab"], object), count=np.array(2))
    answer = remote.infer("repeat", inputs, outputs=[triton.InferRequestedOutput("l")])
    assert answer.as_numpy("l").tolist() == [b"abab"]
    words = {"name": "words", "datatype": "BYTES", "shape": [-1], "parameters": {"aliases": ["w"]}}
    assert remote.get_model_metadata("repeat")["inputs"][0] == words
    assert remote.get_model_config("repeat")["input"][0]["data_type"] == "TYPE_STRING"
    assert remote.get_model_metadata("noted")["properties"] == {"names": "{0: 'cat'}"}
    assert remote.get_model_config("noted")["parameters"]["names"] == {"string_value": "{0: 'cat'}"}
    assert ask(process, "/v2/models/conjugate")[0] == 501
