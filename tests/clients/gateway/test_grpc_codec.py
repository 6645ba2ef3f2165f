"""Taking gRPC's requests apart, against protobuf's own parser with Triton's schema."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferRequest

from trilane import InvalidArgumentError
from trilane.clients.gateway.grpc import codec

PARTS = st.one_of(
    st.builds(ModelInferRequest, model_name=st.text(max_size=3), id=st.text(max_size=3)),
    st.sampled_from([0, 1, 127, 128, 20_000]).map(
        lambda size: ModelInferRequest(raw_input_contents=[np.arange(size).astype("u1").tobytes()])
    ),
).map(lambda message: message.SerializeToString())
UNKNOWN_FIELDS = st.sampled_from([b"\x40\x05", b"\x42\x01a", b"\x82\x01\x01a"])


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(PARTS | UNKNOWN_FIELDS, max_size=6).map(b"".join), st.integers(0, 3))
def test_fields_in_any_order_or_cut_short_mean_what_they_mean_to_protobuf(packet, cut):
    packet = packet[: len(packet) - cut]
    try:
        expected = ModelInferRequest.FromString(packet)
    except DecodeError:
        with pytest.raises(InvalidArgumentError, match="not this method's message"):
            codec.decode(packet)
        return
    request, spans = codec.decode(packet)
    assert (
        (request.name, request.id) == codec.identify(packet) == (expected.model_name, expected.id)
    )
    assert [*(packet[span] for span in spans), *request.more_raw] == list(
        expected.raw_input_contents
    )
