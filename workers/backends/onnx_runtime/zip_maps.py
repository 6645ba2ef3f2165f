"""``ZipMap``, with which scikit-learn's classifiers turn each row of probabilities into a map.

An output that it makes becomes the tensor of those rows, and its keys become metadata. No operator
can read a list of maps, so nothing but an output depends on one.
"""

from __future__ import annotations

import json

from onnx import ModelProto, NodeProto, TensorProto, helper

from trilane.workers.compute.importers.from_onnx.tensors import text


def classes(model: ModelProto) -> dict[str, str]:
    """Return the class of each column as a JSON list, under the key "OUTPUT.classes"."""
    return {
        f"{text(node.output[0])}.classes": json.dumps(
            [key for x in node.attribute for key in (*x.ints, *map(text, x.strings))],
            ensure_ascii=False,
        )
        for node in _zip_maps(model)
    }


def bypass(model: ModelProto) -> None:
    """Have each ``ZipMap`` pass on the tensor that it reads."""
    made = set()
    for node in _zip_maps(model):
        node.domain, node.op_type = "", "Identity"
        del node.attribute[:]
        made.add(node.output[0])
    for info in (*model.graph.value_info, *model.graph.output):
        if info.name in made:
            info.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def _zip_maps(model: ModelProto) -> list[NodeProto]:
    return [
        node
        for node in model.graph.node
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and node.output
    ]
