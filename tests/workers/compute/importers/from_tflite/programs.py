"""Small TFLite models of several nodes or subgraphs. Each function gives a file's bytes."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.tflite_files import Writer, result, stored
from tests.workers.compute.models import integers, noise

TRUTH, ONE = [result(bool)], np.float32([1])


def choose(w, condition, if_true, if_false, *operands, to=None):
    then, otherwise = (w.subgraph(branch, *operands) for branch in (if_true, if_false))
    indices = {"thenSubgraphIndex": then, "elseSubgraphIndex": otherwise}
    return w.IF(condition, *operands, to=to or operands[:1], options="If", **indices)


def repeat(w, condition, body, *operands):
    operands = list(map(w.tensor, operands))
    test, step = (w.subgraph(part, *operands) for part in (condition, body))
    indices = {"condSubgraphIndex": test, "bodySubgraphIndex": step}
    return w.WHILE(*operands, to=operands, options="While", **indices)


def handle(w, name):
    resource = result(type=schema.TensorType.RESOURCE)
    return w.VAR_HANDLE(to=[resource], options="VarHandle", sharedName=name, container="")


def initialise(w, **values):
    def assign():
        for name, value in values.items():
            w.ASSIGN_VARIABLE(handle(w, name), value, to=[])
        return []

    w.CALL_ONCE(to=[], options="CallOnce", initSubgraphIndex=w.subgraph(assign))


def read(w, name, like):
    return w.READ_VARIABLE(handle(w, name), to=[like])


def join(w, *parts):
    return w.CONCATENATION(*parts, options="Concatenation")


def branches():
    """Takes two truths and x. One branch has a branch of its own, whose results differ in size."""
    w = Writer()
    outer, inner, x = w.input([True]), w.input([True]), w.input(noise(2, 3))

    def nested(x, inner):
        return [choose(w, inner, lambda y: [join(w, y, y)], lambda y: [w.NEG(y)], x)]

    return w.build(choose(w, outer, nested, lambda x, _: [w.MUL(x, noise(3))], x, inner))


def recurrence():
    """Takes a count and x. So many times, it applies a layer and appends the result to a list."""
    w = Writer()
    count, x = w.input(np.int32([3])), w.input(noise(1, 4))

    def body(i, count, x, rows, weights):
        y = w.TANH(w.FULLY_CONNECTED(x, weights, None, options="FullyConnected"))
        return [w.ADD(i, [1]), count, y, join(w, rows, y), weights]

    def goes_on(i, count, *_):
        return [w.LESS(i, count, to=TRUTH)]

    return w.build(*repeat(w, goes_on, body, [0], count, x, w.NEG(x), noise(4, 4))[2:4])


def counted(steps=6, width=4, weights=None):
    """Takes x, and goes through its rows as Keras's layers do: the counter cuts a list in two."""
    w = Writer()
    x, weights = (
        w.input(noise(steps, width)),
        noise(width, width) / 16 if weights is None else weights,
    )

    some = [result(shape=[1, width], shapeSignature=[-1, width])]

    def body(i, rows, state, x):
        row, following = w.GATHER(x, i, options="Gather"), w.ADD(i, [1])
        state = w.TANH(
            w.FULLY_CONNECTED(w.ADD(state, row), weights, None, options="FullyConnected")
        )
        before = w.SLICE(rows, [0, 0], join(w, i, [-1]), to=some)
        after = w.SLICE(rows, join(w, following, [0]), [-1, -1], to=some)
        return [following, join(w, before, state, after), state, x]

    zeros = (np.zeros((count, width), "f") for count in (steps, 1))
    return w.build(repeat(w, lambda i, *_: [w.LESS(i, [steps], to=TRUTH)], body, [0], *zeros, x)[1])


def endless(*, grows=False):
    """Takes x, and loops for as long as that is positive."""
    w = Writer()

    def body(x, y):
        return [x, join(w, y, y) if grows else w.NEG(y)]

    x = w.input(ONE)
    return w.build(repeat(w, lambda x, _: [w.GREATER(x, 0 * ONE, to=TRUTH)], body, x, w.NEG(x))[1])


def streaming():
    """Takes x, and keeps its last rows in a variable. It gives that before and after the update."""
    w = Writer()
    x = w.input(noise(2, 3))
    initialise(w, rows=noise(3, 3))
    before = read(w, "rows", result(shape=[3, 3]))
    w.ASSIGN_VARIABLE(handle(w, "rows"), w.SLICE(join(w, before, x), [2, 0], [3, 3]), to=[])
    return w.build(w.NEG(before), read(w, "rows", before))


def counting():
    """Takes a count and a truth. A loop adds to one variable, and a branch within it to another."""
    w = Writer()
    count, truth = w.input(np.int32([3])), w.input([True])
    initialise(w, total=2 * ONE, product=3 * ONE)

    def update(name, operator):
        total, own = (read(w, each, result(shape=[1])) for each in ("total", name))
        w.ASSIGN_VARIABLE(handle(w, name), operator(own, total), to=[])

    def multiply(i):
        update("product", w.MUL)
        return [w.ADD(i, [1])]

    def body(i, count, truth):
        update("total", w.ADD)
        return [choose(w, truth, multiply, lambda i: [w.ADD(i, [2])], i), count, truth]

    i, *_ = repeat(w, lambda i, n, _: [w.LESS(i, n, to=TRUTH)], body, [0], count, truth)
    return w.build(i, *(read(w, name, result(shape=[1])) for name in ("total", "product")))


def composite():
    """Takes x, and calls one subgraph twice."""
    w = Writer()
    x = w.input(noise(2, 3))
    index = w.subgraph(lambda a, b: [w.MUL(w.TANH(a), b)], x, x)
    fields = {"name": "acme.gate", "decompositionSubgraphIndex": index, "compositeAttributes": [1]}
    for other in (x, noise(2, 3, seed=1)):
        x = w.STABLEHLO_COMPOSITE(x, other, options="StableHLOComposite", **fields)
    return w.build(x)


def spectrum(shape=(2, 1, 12), lengths=(1, 16)):
    """Takes x, and gives the parts and the magnitudes of its transform, after some arithmetic."""
    w = Writer()
    z = w.RFFT2D(w.input(noise(*shape)), lengths, to=[result(np.complex64)])
    z = w.RESHAPE(w.MUL(z, z), [2, -1])
    z = w.SQUEEZE(w.EXPAND_DIMS(z, 1), options="Squeeze")
    return w.build(*(part(z, to=[result()]) for part in (w.REAL, w.IMAG, w.COMPLEX_ABS)))


def sparse(dense, block=None, index_type=np.int32, quant=None):
    """A matrix in compressed rows, of single elements or of blocks."""
    height, width = block or (1, 1)
    rows, columns = dense.shape[0] // height, dense.shape[1] // width
    blocks = dense.reshape(rows, height, columns, width).swapaxes(1, 2)
    kept = blocks.any((2, 3))
    name = f"{np.dtype(index_type).name.title()}Vector"
    kind, vector = getattr(schema.SparseIndexVector, name), getattr(schema, f"{name}T")
    segments, indices = np.append(0, kept.sum(1).cumsum()), kept.nonzero()[1]
    lists = [x for part in (segments, indices) for x in (kind, vector(part.astype(index_type)))]
    blocked = [axis for axis in (0, 1) if (height, width)[axis] > 1]
    levels = [schema.DimensionMetadataT(0, rows), schema.DimensionMetadataT(1, 0, *lists)]
    levels += [schema.DimensionMetadataT(0, block[axis]) for axis in blocked]
    sparsity = schema.SparsityParametersT(list(range(len(levels))), blocked, levels)
    return stored(blocks[kept], quant, shape=list(dense.shape), sparsity=sparsity)


def pruned(block=(2, 4), index_type=np.uint8, *, densify=True):
    """Takes x, and multiplies it with sparse weights."""
    w, (height, width) = Writer(), block or (1, 1)
    kept = np.kron(noise(6 // height, 16 // width) > 0, np.ones((height, width), "f"))
    weights = sparse(noise(6, 16, seed=1) * kept, block, index_type)
    weights = w.DENSIFY(weights) if densify else weights
    x = w.input(noise(3, 16))
    return w.build(w.FULLY_CONNECTED(x, weights, noise(6), options="FullyConnected"))


def nibbles(*shape, quant=None, axis=0, **fields):
    """A constant of random 4-bit integers."""
    steps = np.append(integers(np.int8, *shape) >> 4, np.int8(0)).view(np.uint8) & 15
    packed = steps[:-1:2] | steps[1::2] << 4
    return stored(packed, quant, axis, shape=list(shape), type=schema.TensorType.INT4, **fields)


def blockwise():
    """Takes x, and multiplies it with 4-bit weights that have a scale for each 32.

    The scales are exact in bfloat16, to which LiteRT's default kernels round them.
    """
    w = Writer()
    x = w.input(noise(3, 64))
    w.tensor((1 + abs(noise(6, 2) * 20).round()).astype(np.float16) / 256)
    details = schema.BlockwiseQuantizationT(scales=1, zeroPoints=-1, blockSize=32)
    kind = schema.QuantizationDetails.BlockwiseQuantization
    quant = schema.QuantizationParametersT(detailsType=kind, details=details)
    operands = x, nibbles(6, 64, quantization=quant), noise(6)
    return w.build(
        w.FULLY_CONNECTED(*operands, to=[result(shape=[3, 6])], options="FullyConnected")
    )
