"""The container, against files that a C program wrote through the format's own header."""

import json
import random
import struct

import pytest

from tests.support.real_models import shared_file
from trilane import InvalidModelError, NotSupportedError
from trilane.runtime import npubin

NAMES = ["v1", "v2", "v3", "v3_full"]
NAMES += [f"v3_ext_{kind}" for kind in ("both", "magic", "magic_profile", "profile")]


def sample(name):
    expected = json.loads(shared_file(f"npubin/{name}.json").read_text())
    return shared_file(f"npubin/{name}.tvn").read_bytes(), expected


def pattern(part):
    rule = part["pattern"]
    return bytes((i * rule["mul"] + rule["add"]) % 251 for i in range(part["size"]))


@pytest.mark.parametrize("name", NAMES)
def test_every_field_and_part(name):
    data, expected = sample(name)
    file = npubin.read(memoryview(data))
    assert (file.fields, file.versions) == (expected["fields"], expected["derived"])
    assert file.compiler_data == pattern(expected["reserved_compiler"])
    assert file.body == pattern(expected["program"]) + pattern(expected["weights"])
    if profile := expected.get("profile"):
        assert len(file.extended) == expected["extended"]["size"]
        assert file.profile.nodes == [(node["id"], node["name"]) for node in profile["nodes"]]
        assert file.profile.instructions == [(i["id"], i["node_ids"]) for i in profile["visa"]]
    else:
        assert file.profile is None and file.extended == pattern(expected["extended"])


def test_every_truncation_is_named():
    data, _ = sample("v3_ext_profile")
    for length in range(8, len(data)):
        with pytest.raises(InvalidModelError, match="is truncated"):
            npubin.read(memoryview(data[:length]))
    with pytest.raises(InvalidModelError, match="something appended"):
        npubin.read(memoryview(data + b"\n"))


@pytest.mark.parametrize(
    ("offset", "value", "complaint"),
    [
        (224, 334, "its parts make 5,585 bytes, its size 5,584"),
        (240, 257, "segment_num is 257"),
        (1268, 5, "weight_seg_idx has 5, of 5 segments"),
        (1272, 17, "input_seg_num is 17"),
        (1988, 9, "output_seg_idx has 9"),
        (4096 + 12, 5, "its node table"),
        (4096 + 16, 4, "its instruction table"),
        (4096 + 24, 2**32 - 1, "its node table"),
    ],
)
def test_an_inconsistency_is_named(offset, value, complaint):
    data = bytearray(sample("v3_ext_profile")[0])
    struct.pack_into("<I", data, offset, value)
    with pytest.raises(InvalidModelError, match=f"inconsistent: .*{complaint}"):
        npubin.read(memoryview(data))


def test_damage_gives_only_our_errors():
    original, chance, outcomes = sample("v3_ext_both")[0], random.Random(0), set()
    for _ in range(3000):
        data = bytearray(original)
        for start, end in chance.sample([(0, 2), (176, 244), (1268, 1280), (4096, 4262)], 2):
            data[chance.randrange(start, end)] = chance.choice([0, 1, 3, chance.randrange(256)])
        try:
            outcomes.add(type(npubin.read(memoryview(data))))
        except (InvalidModelError, NotSupportedError) as error:
            outcomes.add(type(error))
    assert len(outcomes) == 3
