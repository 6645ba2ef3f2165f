"""The promises of each release that can be checked without a daemon."""

import msgpack
import pytest
from msgspec.msgpack import Decoder

from tests.compatibility import api, commands, facts, pickles, wire
from tests.compatibility.facts import assert_kept, assert_none, each_release
from trilane import InvalidArgumentError
from trilane.runtime.protocol import client as protocol
from trilane.runtime.protocol.channel import decode, encode


@each_release
def test_public_names_and_arguments(release):
    assert_none(api.breaks(facts.read(release / "api.txt"), api.describe_all(inherited=True)))


@each_release
def test_commands_and_flags(release):
    assert_kept(facts.read(release / "commands.txt"), commands.describe_commands())


@each_release
def test_settings_and_their_defaults(release):
    assert_kept(facts.read(release / "settings.txt"), commands.describe_settings())


@each_release
def test_config_and_mix_files(release):
    folder = release / "files"
    assert_kept(facts.read(folder / "values.txt"), commands.describe_files(folder))


@each_release
def test_pickles_load_whole(release):
    folder = release / "pickles"
    assert_kept(facts.read(folder / "values.txt"), pickles.describe_pickles(folder))


def decoded_steps(release):
    """Each recorded step with its packet, as read by each of today's decoders that takes it."""
    decoders = [value for value in vars(protocol).values() if isinstance(value, Decoder)]
    decoders.append(Decoder(protocol.Started))
    for path in sorted((release / "wire").iterdir()):
        for step in wire.read(path):
            messages, refusals = [], []
            for decoder in decoders:
                try:
                    messages.append(decode(decoder, bytes.fromhex(step["bytes"])))
                except InvalidArgumentError as error:
                    refusals.append(str(error))
            assert messages, f"no decoder reads the recorded {step['tag']}: {refusals}"
            yield from ((step, message) for message in messages)


@each_release
def test_messages_decode_to_the_same_values(release):
    for step, message in decoded_steps(release):
        assert_none(wire.differences(step["fields"], wire.fields_of(message), step["tag"]))


@each_release
def test_messages_encode_to_the_same_leading_fields(release):
    for step, message in decoded_steps(release):
        tag, *fields = wire.fields_of(msgpack.unpackb(encode(message)))
        assert tag == step["tag"]
        assert_none(wire.differences(step["fields"], fields, tag))


def test_every_message_of_the_first_release_is_recorded():
    tags = {step["tag"] for step, _ in decoded_steps(facts.HERE / "release1")}
    assert tags == {
        *("hello", "join", "attach", "detach", "load", "use", "unload", "trim", "survey"),
        *("devices", "submit", "cancel", "welcome", "farewell", "started", "loaded"),
        *("notloaded", "informed", "outcome"),
    }


@pytest.mark.parametrize(
    ("signature", "is_break"),
    [
        ("def (a, b=1, *, c=2)", False),
        ("def (a, b=1, d=0, *, c=2, e=3)", False),
        ("def (a=0, b=1, c=2)", False),
        ("def (x, b=1, *, c=2)", True),
        ("def (a, d=0, b=1, *, c=2)", True),
        ("def (a, *, b=1, c=2)", True),
        ("def (a, /, b=1, *, c=2)", True),
        ("def (a, b=5, *, c=2)", True),
        ("def (a, b, *, c=2)", True),
        ("def (a, b=1)", True),
        ("def (a, b=1, *, c=2, d)", True),
        ("async def (a, b=1, *, c=2)", True),
        ("attribute", True),
    ],
)
def test_which_changes_of_a_signature_count_as_breaks(signature, is_break):
    assert any(api.breaks({"f": "def (a, b=1, *, c=2)"}, {"f": signature})) == is_break
