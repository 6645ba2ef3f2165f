"""The broker's decoders on damaged input: a message or our own error, in bounded memory."""

import contextlib
import tracemalloc

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.damage import MESSAGES, damaged_bytes, damaged_fields
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.protocol import client
from trilane.runtime.protocol.channel import MAX_MESSAGE_BYTES, decode


def decoded(packet):
    with contextlib.suppress(InvalidArgumentError):
        return [decode(client.CLIENT_MESSAGES, packet)]
    return []


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message[0])
def test_the_originals_are_whole_and_no_truncation_is(message):
    packet = msgpack.packb(message)
    assert [m.__struct_config__.tag for m in decoded(packet)] == message[:1]
    assert not any(decoded(packet[:length]) for length in range(len(packet)))


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(damaged_bytes() | damaged_fields().map(msgpack.packb) | st.binary())
def test_damage_gives_our_error_or_a_message_that_is_what_the_packet_says(packet):
    for message in decoded(packet):
        assert message.__struct_config__.tag.encode() in packet[:24]


HUGE = b"\xff\xff\xff\xff"
FILLINGS = {
    "a huge array": b"\xdd" + HUGE,
    "a huge map": b"\xdf" + HUGE,
    "huge text": b"\xdb" + HUGE,
    "huge bytes": b"\xc6" + HUGE,
    "nested arrays": b"\x91" * (MAX_MESSAGE_BYTES - 200),
    "nested maps": b"\x81\0" * (MAX_MESSAGE_BYTES // 2 - 100),
    "arrays that each claim the rest": b"\xdc\xff\x00" * 15_000 + bytes(0xFF00),
}


@pytest.mark.parametrize("filling", FILLINGS.values(), ids=FILLINGS)
def test_no_field_can_claim_more_memory_than_a_few_packets(filling):
    tracemalloc.start()
    try:
        for message in MESSAGES:
            for place in range(len(message) + 1):
                header = msgpack.Packer().pack_array_header(len(message) + 1)
                packet = header + b"".join(map(msgpack.packb, message[:place])) + filling
                assert not decoded(packet)
        assert tracemalloc.get_traced_memory()[1] < 16 * MAX_MESSAGE_BYTES
    finally:
        tracemalloc.stop()
