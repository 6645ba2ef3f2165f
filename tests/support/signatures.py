"""A TFLite file with several signatures, and what LiteRT's signature runner makes of it."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from tests.support.tflite_files import Writer, pack
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.models import noise

FEEDS = {
    "decode": {"token": noise(2, 3), "is_last": np.array([True])},
    "serving_default": {"x": noise(2, 3)},
    "encode": {"x": noise(2, 3)},
}


def several():
    """For ``pack``. "encode" is the first subgraph, and the signatures are in another order.

    "decode" has a variable and a branch, so it calls further subgraphs.
    """
    w = Writer()
    x, truth = w.input(noise(2, 3)), w.tensor(np.array([True]))
    w.build(w.NEG(x))

    def decode(token, is_last):
        programs.initialise(w, total=noise(2, 3, seed=1))
        total = w.ADD(programs.read(w, "total", token), token)
        w.ASSIGN_VARIABLE(programs.handle(w, "total"), total, to=[])
        choices = lambda y: [w.MUL(y, noise(3))], lambda y: [w.NEG(y)]
        return [programs.choose(w, is_last, *choices, total), total]

    places = [w.subgraph(decode, x, truth), w.subgraph(lambda x: [w.ADD(x, noise(3))], x), 0]
    w.model.signatureDefs = []
    for (name, feed), place in zip(FEEDS.items(), places, strict=True):
        graph = w.model.subgraphs[place]
        inputs = list(map(schema.TensorMapT, feed, graph.inputs))
        outputs = list(map(schema.TensorMapT, (f"{name}_0", f"{name}_1"), graph.outputs))
        w.model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, name, place))
    return w.model


def check(model, name, file=None):
    """Compare a loaded model with a new signature runner."""
    runner = Interpreter(model_content=file or pack(several())).get_signature_runner(name)
    expected = runner(**FEEDS[name])
    assert {spec.aliases for spec in model.outputs} == {(alias,) for alias in expected}
    results = model.run(FEEDS[name], timeout_ms=None)
    for alias, array in expected.items():
        np.testing.assert_array_equal(results[alias], array, strict=True)
