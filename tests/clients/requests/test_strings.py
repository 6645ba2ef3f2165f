"""Tensors of text and bytes, through each way of making a request."""

import pickle

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trilane
import trilane.aio
from tests.support import edge_models, raw
from tests.support.raw import RawClient
from trilane import InvalidArgumentError, InvalidDataError, NotSupportedError, TensorSpec
from trilane.runtime import strings

NAMES = "text", "blobs", "shout", "repeat", "echo", "spell", "conjugate"
SETTINGS = edge_models.installing(*NAMES)
AWKWARD = ["", "\0", "a\0b\0", " é😀\U0010ffff ", "x" * 70_000]


@pytest.fixture(scope="module")
def use(shared_daemon):
    with shared_daemon.connect() as client:
        yield {name: client.model(name, timeout_ms=None) for name in NAMES}


def assert_holds(array, expected):
    assert isinstance(array, np.ndarray) and array.dtype == object and array.flags.writeable
    assert repr(array.tolist()) == repr(expected)


def test_a_spec_of_strings_has_objects_of_its_element(use):
    for element, model in ((str, use["text"]), (bytes, use["blobs"])):
        (spec,) = model.inputs
        assert spec == TensorSpec("x", None, element) == pickle.loads(pickle.dumps(spec))
        assert (spec.dtype, spec.element) == (object, element)
    assert use["text"].inputs != use["blobs"].inputs and use["repeat"].inputs[1].element is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (AWKWARD, AWKWARD),
        ([["a", "b"], ["c", ""]], [["a", "b"], ["c", ""]]),
        (np.array([["a", "b\0c"], ["é", ""]]).T, [["a", "é"], ["b\0c", ""]]),
        (np.array(AWKWARD, np.dtypes.StringDType()), AWKWARD),
        (np.array(AWKWARD, object)[::-1], AWKWARD[::-1]),
        (np.array(["é".encode(), b""]), ["é", ""]),
        ((np.str_("a"), np.bytes_(b"b")), ["a", "b"]),
        ("alone\0", "alone\0"),
        ([], []),
        (np.empty((2, 0), str), [[], []]),
    ],
    ids=range(10),
)
def test_text_survives_in_any_container(use, value, expected):
    assert_holds(use["text"].run(value)[0], expected)
    encoded = np.frompyfunc(str.encode, 1, 1)(np.array(expected, object))
    assert_holds(use["blobs"].run(value)[0], np.array(encoded, object).tolist())


def test_bytes_survive_whatever_they_hold_and_however_large(use):
    items = [b"", b"\0\0", bytes(range(256)), b"\xff" * 2**22]
    assert use["blobs"].run(items)[0].tolist() == items
    for kind in (bytearray, memoryview):
        assert_holds(use["blobs"].run(kind(b"\xff\0"))[0], b"\xff\0")
        assert_holds(use["blobs"].run([kind(b"ab"), kind(b"cd")])[0], [b"ab", b"cd"])


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("text", ["a\ud800"], r"needs str, got text with the lone surrogate '\\ud800'"),
        ("blobs", np.array(["\udc80"]), "needs bytes, got text with the lone surrogate"),
        ("text", [b"a\xff"], "needs str, got bytes that are not UTF-8 at position 1"),
        ("text", ["a", None], "an item of type NoneType"),
        ("blobs", np.arange(3, dtype=np.uint8), "an item of type int"),
        ("text", [["a"], ["b", "c"]], "rows differ in length"),
        ("shout", [["a"]], r"needs shape \(None,\), got \(1, 1\)"),
        ("echo", ["a", 1], "an item of type int"),
    ],
)
def test_what_is_no_text_is_refused_at_the_call(use, name, value, complaint):
    with pytest.raises(InvalidDataError, match=complaint):
        use[name].submit(value)


def test_numbers_never_pass_for_the_last_requests_packed_text(use):
    use["text"].run(["a"])
    with pytest.raises(InvalidDataError):
        use["text"].run(np.frombuffer(msgpack.packb([[1], ["b"]]), np.uint8))


def test_outputs_grow_and_shrink_beside_numbers(use):
    for count in (1, 1, 2, 50_000, 0, 3):
        result = use["repeat"].run(["ab", "é"], count)
        assert result["long"].tolist() == ["ab" * count, "é" * count]
        assert result["sizes"].tolist() == [2 * count, count]
    assert_holds(pickle.loads(pickle.dumps(result))["l"], ["ababab", "ééé"])
    with pytest.raises(trilane.OperationFailedError, match="type int, where str is needed"):
        use["repeat"].run(["a"], -1)


async def test_every_way_of_asking(use, daemon):
    shout, words = use["shout"], [f"w{n % 11}" for n in range(300)]
    assert [r[0][0] for r in shout.map(words)] == [word.upper() for word in words]
    assert_holds(shout.submit({"words": ["a", "b"]}).result()[0], ["A", "B"])
    with shout.stream(mode="wait") as stream:
        assert [stream.push([word]).result()[0][0] for word in "abc"] == ["A", "B", "C"]
    assert shout.profile(["a"], runs=2).runs == 2
    async with trilane.aio.connect(daemon.address) as client:
        model = await client.model("shout", timeout_ms=None)
        assert (await model.run(["a" * 2**21]))[0][0] == "A" * 2**21
        assert [r[0].tolist() async for r in model.map([["a"], []])] == [["A"], []]


def test_a_bare_callable_takes_and_gives_them(use):
    words, blobs, numbers = use["echo"].run(AWKWARD, b"\xff\0", [1.5])
    assert_holds(words, AWKWARD)
    assert_holds(blobs, b"\xff\0")
    assert numbers.tolist() == [1.5]
    assert_holds(use["spell"].run([1, 2])[0], ["1", "2"])


def test_buffers_and_bursts_say_that_they_hold_only_numbers(client):
    model, sizes = client.model("repeat"), client.buffer(1, "int64")
    assert model.run(["ab"], 2, out=[None, sizes])[0][0] == "abab" and sizes.array[0] == 4
    for error, use in (
        (InvalidArgumentError, lambda: client.buffer(TensorSpec("x", [1], str))),
        (InvalidDataError, lambda: model.run(sizes, 1)),
        (InvalidDataError, lambda: model.run(["a"], 1, out=[sizes, None])),
        (NotSupportedError, model.burst),
    ):
        with pytest.raises(error, match="only numbers"):
            use()


def test_complex_numbers_cross_too(use):
    for value in (np.complex64([1 + 2j]), [1 + 2j]):
        (answer,) = use["conjugate"].run(value)
        np.testing.assert_array_equal(answer, np.complex64([1 - 2j]), strict=True)


def test_a_client_of_the_documented_protocol_and_its_bad_packings(daemon):
    with RawClient(daemon.address) as client:
        with raw.memfd(bytes(65536)) as table:
            client.send(["hello", 1, client.token, "raw", ["types"]], table)
        segment = client.attach(1, bytes(256))
        client.send(["use", 1, "shout", []])
        assert client.receive()[0] == "welcome" and client.receive()[3][0][2] == "str"

        def ask(number, packed):
            segment[: len(packed)] = packed
            return client.ask(number, 1, [[1, 0, "str", [len(packed)]]], [[1, 128, 128, True]])

        good, expected = (msgpack.packb([[2], items]) for items in (["a", "b"], ["A", "B"]))
        wrong = [[2], ["a"]], [[1], [b"a"]], [[1, 1], ["a"]], [[-1], []], [[0, 2**62, 2**62], []]
        bad = b"", good[:-1], good + b"\0", b"\x92\x91\x01\x91\xa1\xff", *map(msgpack.packb, wrong)
        for number, packed in enumerate(
            [*bad, b"\x92\x91\xce\xff\xff\xff\xff\xdd\xff\xff\xff\xff"]
        ):
            status, failure = ask(number + 2, packed)
            assert (status, failure[0]) == (raw.FAILED, "invalid_data"), packed
        assert ask(1, good) == (raw.FINISHED, None) and segment[128:].startswith(expected)


def test_a_client_of_an_older_release_is_refused_them(daemon):
    with RawClient(daemon.address) as client:
        client.hello()
        client.attach(1, bytes(64))
        client.send(["use", 1, "shout", []])
        assert client.receive()[0] == "welcome"
        assert [(kind, code) for kind, _, (code, _), _ in [client.receive()]] == [
            ("notloaded", "not_supported")
        ]
        client.send(["use", 2, "spell", []])
        assert client.receive()[0] == "loaded"
        status, failure = client.ask(1, 2, [[1, 0, "int8", [2]]], [])
        assert (status, failure[0]) == (raw.FAILED, "not_supported")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2), st.binary(max_size=5)), max_size=3)
)
def test_a_damaged_packing_is_refused_or_is_all_text(edits):
    packed = strings.pack(np.array([["a", "é"] * 8, ["", "\0"] * 8], object), str)
    content = bytearray(packed.tobytes())
    for start, length, replacement in edits:
        content[start : start + length] = replacement
    try:
        array = strings.unpack(np.frombuffer(content, packed.dtype))
    except ValueError:
        return
    assert {type(item) for item in array.flat} <= {str}
