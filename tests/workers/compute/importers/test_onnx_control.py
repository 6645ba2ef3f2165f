"""Functions, loops, branches and sequences in ONNX files, against onnxruntime."""

import dataclasses
import io
import itertools
import random

import numpy as np
import onnx
import pytest

import trilane
from tests.workers.compute.models import Core, assert_close, check, noise, run_onnxruntime
from trilane.runtime.errors import (
    InvalidDataError,
    InvalidModelError,
    NotSupportedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.workers.backends.core import CoreBackend, write_portable
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute import workspace
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.formats import image as images
from trilane.workers.compute.importers.from_image import import_image
from trilane.workers.compute.importers.refusals import UnsupportedNodesError
from trilane.workers.compute.ir.lower import lower
from trilane.workers.compute.workspace import never_interrupt


def parsed(text, opset=18):
    head = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1, "ai.onnx.ml" : 3]>'
    function = f'<domain: "own", opset_import: ["" : {opset}, "own" : 1, "ai.onnx.ml" : 3]>'
    return onnx.parser.parse_model(head + text.replace("FUNCTION", function)).SerializeToString()


FUNCTIONS = parsed("""
    main (float[n, 3] x, float top, bool c) => (float[?, 3] y, float[?, 3] z, float[?, 3] w) {
        y, rest = own.Outer <slope = 0.5> (x, top, c)
        z = own.Outer (rest, , c)
        , w = own.Outer <slope = 3.0> (z, , c)
    }
    FUNCTION Outer <slope: float = 0.25> (x, top, c) => (y, z) {
        y = own.Inner <alpha: float = @slope> (x, top, c)
        z = own.Inner (y, top, c)
    }
    FUNCTION Inner <alpha> (x, top, c) => (y) {
        y = If (c) <
            then_branch = a () => (float[?, 3] r) { r = LeakyRelu <alpha: float = @alpha> (x) },
            else_branch = b () => (float[?, 3] r) { r = Clip (x, , top) }
        >
    }""")


@pytest.mark.parametrize("truth", [True, False])
def test_functions_pass_on_attributes_defaults_and_absent_inputs(truth):
    x, top = noise(4, 3), np.array(0.1, np.float32)

    def inner(x, alpha, top):
        return np.where(x > 0, x, np.float32(alpha) * x) if truth else np.minimum(x, top)

    y = inner(x, 0.5, top)
    z = inner(inner(y, 0.01, top), 0.25, np.inf)
    w = inner(inner(z, 3, np.inf), 0.01, np.inf)
    assert_close(Core(FUNCTIONS).run(x, top, np.array(truth)), [y, z, w])


def test_a_functions_body_is_fused_like_any_other_nodes():
    model = parsed("""
        main (float[n, 2] x) => (float[?, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            y = own.Dense (x, w)
        }
        FUNCTION Dense (x, w) => (y) { product = MatMul (x, w)  y = Relu (product) }""")
    assert check(model, noise(5, 2)).operators() == ["Linear"]


def test_a_refusal_within_a_function_names_both_nodes():
    model = parsed("""
        main (float[2] x) => (float[2] y) { [call] y = own.F (x) }
        FUNCTION F (x) => (y) { [odd] y = ai.onnx.ml.Binarizer (x) }""")
    with pytest.raises(UnsupportedNodesError, match=r"Binarizer.*node 'call/odd'") as caught:
        Core(model)
    assert list(caught.value.reasons) == ["call"]


def chain(length, calls, last):
    body = " ".join(f"y{i + 1} = own.NEXT (y{i})" for i in range(calls))
    functions = [
        f"FUNCTION F{n} (y0) => (y{calls}) {{ {body} }}".replace("NEXT", f"F{n + 1}")
        for n in range(length)
    ]
    end = f"FUNCTION F{length} (x) => (y) {{ y = {last} (x) }}"
    return parsed("main (float[2] x) => (float[2] y) { y = own.F0 (x) }" + "".join(functions) + end)


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [
        (chain(2, 1, "own.F1"), InvalidModelError, "function 'F1' calls itself"),
        (chain(40, 2, "Relu"), NotSupportedError, "limit is 100,000"),
        (chain(2000, 1, "Relu"), NotSupportedError, "64 deep"),
    ],
    ids=["recursive", "exponential", "deep"],
)
def test_functions_without_bounds_are_refused(model, error, words):
    with pytest.raises(error, match=words):
        Core(model)


@pytest.mark.parametrize(
    "node",
    [
        "ReduceL1 <axes = [1]>",
        "ReduceSumSquare <keepdims = 0>",
        "Selu <gamma = 2.0>",
        "Softsign",
        "Shrink",
    ],
)
def test_an_operator_that_is_older_than_its_function(node):
    check(parsed(f"main (float[n, 3] x) => (y) {{ y = {node} (x) }}", opset=11), noise(2, 3))


RECURRENCE = parsed("""
    main (int64 most, bool begins, float[n, 2] x, float limit) => (last, grown, rows, numbers)
        <float[2, 2] w = {0.5, -1, 2, 0.25}> {
        outer = Sin (x)
        last, grown, rows, numbers = Loop (most, begins, x, x) <body = body
            (int64 i, bool c, float[?, 2] h, float[?, 2] g)
            => (bool more, float[?, 2] next, float[?, 2] longer, float[?, 2] row, int64 j) {
            product = MatMul (h, w)
            next = Add (product, outer)
            longer = Concat <axis = 0> (g, next)
            row = Tanh (h)
            j = Identity (i)
            number = Cast <to = 1> (i)
            more = Less (number, limit)
        }>
    }""")


@pytest.mark.parametrize(
    ("most", "begins", "limit"),
    [(5, 1, 99), (99, 1, 2), (1, 1, 9), (0, 1, 9), (-1, 1, 9), (3, 0, 9)],
)
def test_a_loop_carries_grows_and_stacks(most, begins, limit):
    inputs = np.array(most), np.array(begins, bool), noise(3, 2), np.array(limit, np.float32)
    core = check(RECURRENCE, *inputs)
    assert "Linear" in core.operators()
    assert [spec.shape for spec in core.signature.outputs][:2] == [(None, 2), (None, 2)]


NESTED = parsed("""
    main (float[n] x, bool c) => (y) <int64 three = {3}, int64 two = {2}> {
        y = If (c) <else_branch = no () => (float[?] r) { r = Neg (x) },
            then_branch = yes () => (float[?] r) {
            sum = Loop (three, , x) <body = outer
                (int64[1] i, bool[1] c1, float[?] a) => (bool[1] c2, float[?] b) {
                c2 = Identity (c1)
                b = Loop (i, , a) <body = inner
                    (int64 j, bool c3, float[?] d) => (bool c4, float[?] e) {
                    c4 = Identity (c3)
                    rest = Mod (j, two)
                    odd = Cast <to = 9> (rest)
                    e = If (odd) <
                        then_branch = p () => (float[?] s) { s = Concat <axis = 0> (d, x) },
                        else_branch = q () => (float[?] s) { s = Add (d, d) }
                    >
                }>
            }>
            r = Concat <axis = 0> (sum, x)
        }>
    }""")


@pytest.mark.parametrize("truth", [True, False])
def test_loops_and_branches_within_each_other(truth):
    check(NESTED, noise(3), np.array(truth))


def test_a_carried_value_may_change_its_rank():
    model = parsed("""
        main (int64 n, float[2] x) => (y) <int64[1] first = {0}> {
            y = Loop (n, , x) <body = body (int64 i, bool c, a) => (bool d, b) {
                d = Identity (c)  b = Unsqueeze (a, first)
            }>
        }""")
    core = Core(model)
    assert [core.run(np.array(n), noise(2))[0].shape for n in (0, 2)] == [(2,), (1, 1, 2)]


def scan(attributes):
    return parsed(f"""
        main (float[3] s, float[?, ?] a, float[?, ?] b) => (last, sums, products) {{
            last, sums, products = Scan (s, a, b) <num_scan_inputs = 2, {attributes} body = body
                (float[3] old, float[3] p, float[3] q)
                => (float[3] new, float[3] sum, float[3] product) {{
                product = Mul (p, q)  new = Add (old, product)  sum = Identity (new)
            }}>
        }}""")


TURNED = scan(
    "scan_input_axes = [0, -1], scan_input_directions = [1, 0], "
    "scan_output_axes = [-1, 0], scan_output_directions = [0, 1],"
)


def test_a_scan_along_any_axis_in_either_direction():
    check(scan(""), noise(3), noise(5, 3), noise(5, 3, seed=1))
    core = check(TURNED, noise(3), noise(5, 3), noise(3, 5))
    with pytest.raises(InvalidDataError, match="scanned inputs of one length"):
        core.run(noise(3), noise(5, 3), noise(3, 4))


def endless(step, stacked=""):
    return parsed(f"""
        main (float[n] x, bool c) => (y) <int64[1] times = {{4096}}> {{
            y = If (c) <else_branch = no () => (float[?] r) {{ r = Neg (x) }},
                then_branch = yes () => (float[?] r) {{
                one = Constant <value = float[1] {{1}}> ()
                r {stacked and ", rows"} = Loop (, , one) <body = body
                    (int64 i, bool go, float[?] a)
                    => (bool on, float[?] b {stacked and ", float[?] row"}) {{
                    on = Identity (go)  b = {step}  {stacked}
                }}>
            }}>
        }}""")


class Stopped(BaseException):
    pass


def stop_after(calls):
    counter = itertools.count()

    def checkpoint():
        if next(counter) >= calls:
            raise Stopped

    return checkpoint


def test_an_endless_loop_can_be_interrupted_and_runs_only_in_its_branch():
    core = Core(endless("Identity (a)"))
    with pytest.raises(Stopped):
        core.run(noise(2), np.array(True), checkpoint=stop_after(1000))
    assert_close(core.run(noise(2), np.array(False), checkpoint=stop_after(1000)), [-noise(2)])


def test_what_a_loop_stacks_meets_the_memory_limit(monkeypatch):
    core = Core(endless("Identity (a)", "row = Tile (a, times)"))
    monkeypatch.setattr(workspace, "MAX_RUN_BYTES", 2**22)
    with pytest.raises(ResourceExhaustedError, match="the limit is 4 MiB"):
        core.run(noise(2), np.array(True))


def test_through_the_daemon_loops_meet_the_timeout_and_the_memory_limit(daemon):
    client = daemon.connect()
    with client.load(endless("Neg (a)"), device="core", timeout_ms=100) as model:
        with pytest.raises(trilane.RequestTimeoutError):
            model.run(noise(2), True)
        assert_close(model.run(noise(2), False, timeout_ms=None), [-noise(2)])
    with client.load(endless("Tile (a, times)"), device="core", timeout_ms=None) as model:
        with pytest.raises(trilane.ResourceExhaustedError, match="limit"):
            model.run(noise(2), True)
        assert_close(model.run(noise(2), False), [-noise(2)])


def test_a_profile_has_each_step_of_a_loop_once():
    inputs = np.array(50), np.array(True), noise(3, 2), np.array(99, np.float32)
    (steps,) = Core(RECURRENCE).executable.profile(inputs, never_interrupt, 1)
    (product,) = (step for step in steps if step.operator == "Linear")
    assert product.written_bytes == 50 * inputs[2].nbytes


@pytest.mark.parametrize(
    "bad", ["Reshape (table, five)", "Gather (table, five)", "MatMul (x, table)"]
)
def test_a_branch_that_cannot_be_computed_fails_only_the_runs_that_take_it(bad):
    model = parsed(f"""
        main (float[2] x, bool c) => (y) <float[3] table = {{1, 2, 3}}, int64[1] five = {{5}}> {{
            y = If (c) <then_branch = a () => (float[?] r) {{ [bad] r = {bad} }},
                else_branch = b () => (float[?] r) {{ r = Neg (x) }}>
        }}""")
    core = Core(model)
    assert_close(core.run(noise(2), np.array(False)), [-noise(2)])
    with pytest.raises(InvalidDataError, match="takes a branch in which node 'bad'"):
        core.run(noise(2), np.array(True))


SEQUENCES = parsed("""
    main (float[n, 7] x, bool c) => (a, b, joined, count, picked)
        <int64 zero = {0}, int64 one = {1}, int64 back = {-1}, int64 three = {3},
        int64[2] sizes = {2, 5}> {
        rows = SplitToSequence <keepdims = 0> (x)
        a = SequenceAt (rows, one)
        pairs = SplitToSequence (x, three)
        b = SequenceAt (pairs, one)
        parts = SplitToSequence <axis = -1> (x, three)
        uneven = SplitToSequence <axis = 1> (x, sizes)
        last = SequenceAt (uneven, back)
        more = SequenceInsert (parts, last, back)
        fewer = SequenceErase (more, zero)
        joined = ConcatFromSequence <axis = 1> (fewer)
        count = SequenceLength (fewer)
        twice = SequenceConstruct (x, x)
        picked = If (c) <
            then_branch = p () => (r) { r = ConcatFromSequence <axis = -1, new_axis = 1> (twice) },
            else_branch = q () => (r) { r = ConcatFromSequence <axis = 0, new_axis = 1> (twice) }
        >
    }""")


def test_sequences_within_a_graph():
    check(SEQUENCES, noise(5, 7), np.array(True))


@pytest.mark.parametrize("rows", [2, "n"])
def test_parts_of_size_1_lose_their_axis_as_in_pytorchs_unbind(rows):
    model = parsed(f"""
        main (float[{rows}, 3] x) => (y) <int64 one = {{1}}> {{
            parts = SplitToSequence <keepdims = 0> (x, one)  y = SequenceAt (parts, one)
        }}""")
    check(model, noise(2, 3))


def test_a_computed_position_among_parts_is_checked():
    model = parsed("""
        main (float[n] x, int64 at) => (y) <int64 two = {2}> {
            parts = SplitToSequence (x, two)  y = SequenceAt (parts, at)
        }""")
    core = check(model, noise(5), np.array(-1))
    with pytest.raises(InvalidDataError):
        core.run(noise(5), np.array(3))


def collecting(item, join, split="SplitToSequence <keepdims = 0> (x)", start="SequenceEmpty ()"):
    """A loop over a tensor's parts that appends to a list, as a scripted PyTorch module does."""
    return parsed(f"""
        main (float[n, 2, m] x, int64[k] sizes, bool wanted) => (y, count, total)
            <int64 one = {{1}}, int64 two = {{2}}, int64 back = {{-1}}, float zero = {{0}}> {{
            parts = {split}
            y, count, total = If (wanted) <
                else_branch = no () => (a, b, c) {{
                    a = Neg (x)  b = Neg (two)  c = Neg (zero)
                }},
                then_branch = yes () => (joined, length, sum) {{
                most = SequenceLength (parts)  empty = {start}
                list, sum = Loop (most, , empty, zero) <body = body
                    (int64 i, bool go, old, float s) => (bool on, new, float t) {{
                    on = Identity (go)  part = SequenceAt (parts, i)
                    from_end = Sub (back, i)  other = SequenceAt (parts, from_end)
                    more = ReduceSum <keepdims = 0> (other)  t = Add (s, more)
                    item = {item}  longer = SequenceInsert (old, item)  new = Identity (longer)
                }}>
                joined = ConcatFromSequence <{join}> (list)  length = SequenceLength (list)
            }}>
        }}""")


COLLECTING = collecting("Mul (part, t)", "axis = 0", "SplitToSequence (x, two)")


@pytest.mark.parametrize(
    "model",
    [
        COLLECTING,
        collecting("Mul (part, t)", "axis = 0", "SplitToSequence (x, sizes)"),
        collecting("Mul (part, t)", "axis = 0"),
        collecting("Mul (part, t)", "axis = 1", "SplitToSequence (x)"),
        collecting("Mul (part, t)", "axis = -1, new_axis = 1"),
        collecting("Identity (t)", "axis = 0, new_axis = 1"),
        collecting("Neg (part)", "axis = 0", "SplitToSequence <keepdims = 0> (x, one)"),
        collecting("Expand (t, sizes)", "axis = 0"),
        collecting("Expand (t, sizes)", "axis = 0, new_axis = 1"),
    ],
    ids=["ragged", "listed", "rows", "later", "stack", "scalars", "unbind", "any", "any stack"],
)
def test_a_loop_over_parts_collects_a_sequence(model):
    core = Core(model)
    for shape, sizes, wanted in (
        ((5, 2, 3), [1, 0, 4], 1),
        ((1, 2, 0), [1], 1),
        ((0, 2, 1), [], 0),
    ):
        inputs = noise(*shape), np.array(sizes, np.int64), np.array(wanted, bool)
        if wanted:
            assert_close(core.run(*inputs), run_onnxruntime(model, *inputs))
        else:
            assert core.run(*inputs)[0].shape == shape


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (collecting("Neg (part)", "axis = 1"), "sizes may differ on an axis after the first"),
        (collecting("Neg (part)", "axis = 0", start="SequenceConstruct (x)"), "start empty"),
        (collecting("SequenceLength (old)", "axis = 0"), "depends on the run"),
    ],
    ids=["ragged", "filled", "read"],
)
def test_other_sequences_in_a_loop_are_refused(model, words):
    with pytest.raises(NotSupportedError, match=words):
        Core(model)


def test_a_sequence_that_only_a_run_can_tell_is_refused():
    model = parsed("""
        main (float[n] x) => (y) {
            s = SplitToSequence (x)  [join] y = ConcatFromSequence <axis = 0> (s)
        }""")
    with pytest.raises(NotSupportedError, match=r"depends on the run \(node 'join'\)"):
        Core(model)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initialiser(indices):
    model = onnx.load_from_string(parsed("main (float[2, 3] x) => (y) { y = Add (x, w) }"))
    parts = (
        onnx.numpy_helper.from_array(noise(2), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    check(model.SerializeToString(), noise(2, 3))


@pytest.mark.parametrize("rows", [(1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("columns", [(1, 20), (20, 1), (20, 20)])
def test_dimensions_of_one_name_may_differ(rows, columns):
    model = parsed("""
        main (float[n, m] a, float[n, m] b) => (y, z) {
            s = Add (a, b)  y = Relu (s)  z = Shape (b)
        }""")
    check(model, *map(noise, rows, columns))


def exercise(runner, signature):
    inputs = [
        np.ones([n or 3 for n in x.shape or ()], x.dtype)
        for x in signature.inputs
        if np.prod([n or 3 for n in x.shape or ()], dtype=float) < 1e5
    ]
    if len(inputs) == len(signature.inputs):
        runner.run(inputs, stop_after(200))


@pytest.mark.parametrize(
    "name", ["FUNCTIONS", "RECURRENCE", "NESTED", "TURNED", "SEQUENCES", "COLLECTING"]
)
def test_damaged_files_give_only_our_errors(name):
    original, chance, outcomes = globals()[name], random.Random(0), set()
    for _ in range(400):
        damaged = bytearray(original)
        for place in chance.sample(range(len(original)), chance.choice([1, 1, 2])):
            damaged[place] = chance.choice([chance.randrange(12), chance.choice(original)])
        try:
            image = io.BytesIO()
            signature = write_portable(ModelSource(memoryview(bytes(damaged))), image)
            exercise(CoreBackend().open(image.getbuffer(), 1), signature)
            outcomes.add(None)
        except TrilaneError as error:
            outcomes.add(error.code)
        except Stopped:
            pass
    assert outcomes >= {None, InvalidModelError.code, NotSupportedError.code}


@pytest.mark.parametrize("name", ["RECURRENCE", "NESTED"])
def test_a_compiled_loop_runs_and_rewiring_it_gives_only_our_errors(name):
    image, chance, refused = io.BytesIO(), random.Random(0), 0
    write_portable(ModelSource(memoryview(globals()[name])), image)
    program = lower(import_image(image.getbuffer()))
    inputs = [np.ones([n or 3 for n in x.shape], x.dtype) for x in program.signature.inputs]
    assert_close(
        Runner(program).run(inputs, never_interrupt), run_onnxruntime(globals()[name], *inputs)
    )
    for _ in range(400):
        steps, index = list(program.steps), chance.randrange(len(program.steps))
        reads = list(steps[index].inputs)
        reads[chance.randrange(len(reads))] = chance.randrange(steps[index].outputs[0])
        steps[index] = steps[index]._replace(inputs=tuple(reads))
        images.write_image(dataclasses.replace(program, steps=steps), damaged := io.BytesIO())
        try:
            exercise(Runner(lower(import_image(damaged.getbuffer()))), program.signature)
        except (TrilaneError, Stopped) as error:
            refused += "loop" in str(error)
    assert refused
