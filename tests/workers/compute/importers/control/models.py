"""ONNX files with functions and control flow, and a checkpoint that ends a run of one."""

import itertools

import onnx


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


class Stopped(BaseException):
    pass


def stop_after(calls):
    counter = itertools.count()

    def checkpoint():
        if next(counter) >= calls:
            raise Stopped

    return checkpoint
