"""Detectors in the forms that Frigate takes, and their boxes as other people's code decodes them.

The small ones take their boxes and scores straight from a picture's pixels. The trained one is
UltraFace, with its outputs rearranged.
"""

import functools
import tempfile

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from PIL import Image

from tests.support import models
from tests.support.real_models import (
    LiteRT,
    onnxruntime_session,
    shared_file,
    with_constant_weights,
)
from tests.support.tflite_files import Writer, result, stored

HEIGHT, WIDTH = 8, 16
TENSORFLOW_1, TENSORFLOW_2 = (0, 1, 2, 3), (2, 0, 3, 1)
"""The orders of an SSD's boxes, classes, scores and count."""
_node = helper.make_node


def noise(seed, height=HEIGHT, width=WIDTH):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@functools.cache
def _suppression():
    node = _node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "floor"], ["kept"])
    inputs = [models.tensor(name, "f", [1, None, None]) for name in ("boxes", "scores")]
    limits = {"most": [20], "overlap": np.float32([0.4]), "floor": np.float32([0.4])}
    kept = models.tensor("kept", np.int64, [None, 3])
    return onnxruntime_session(models.build([node], inputs, [kept], **limits))


def suppressed(corners, scores):
    """Frigate's rows by onnxruntime's NonMaxSuppression, from (top, left, bottom, right)."""
    corners, best = corners.astype("f"), scores.max(1).astype("f")
    (kept,) = _suppression().run(None, {"boxes": corners[None], "scores": best[None, None]})
    return np.column_stack([scores.argmax(1), best, corners])[kept[:, 2]]


def yolo_rows(table, height, width):
    """The rows for (boxes, 4 + classes)."""
    centres, sizes = table[:, 1::-1], table[:, 3:1:-1]
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) / ([height, width] * 2)
    return suppressed(corners, table[:, 4:])


def small_yolo(*, dynamic=False, slow=False):
    """Takes NCHW floats. If ``slow``, it takes minutes on a picture that is all white."""
    nodes = [_node("Reshape", ["image", "shape"], ["x"]), _node("Mul", ["x", "scales"], ["y"])]
    constants = {"shape": [1, 8, -1], "scales": _SCALES[:, None]}
    if slow:
        nodes += _long_work("y", "late")
        constants |= {"sides": np.float32([3072, 3072]), "ones": [1, 1], "zero": np.float32(0)}
    image = models.tensor("image", "f", [None, 3, None, None] if dynamic else [1, 3, HEIGHT, WIDTH])
    output = models.tensor(nodes[-1].output[0], "f", [1, 8, None])
    return models.build(nodes, [image], [output], **constants)


_SCALES = np.float32([WIDTH, HEIGHT, WIDTH / 2, HEIGHT / 2, 1, 1, 1, 1])


def _long_work(source, target):
    """Copy a tensor, after products of a matrix whose size depends on the darkest pixel."""
    yield _node("ReduceMin", ["image"], ["darkest"], keepdims=0)
    yield _node("Floor", ["darkest"], ["white"])
    yield _node("Mul", ["white", "sides"], ["wanted"])
    yield _node("Cast", ["wanted"], ["whole"], to=onnx.TensorProto.INT64)
    yield _node("Max", ["whole", "ones"], ["size"])
    yield _node("Expand", ["darkest", "size"], ["m0"])
    for i in range(200):
        yield _node("MatMul", [f"m{i}", "m0"], [f"p{i}"])
        yield _node("Tanh", [f"p{i}"], [f"m{i + 1}"])
    yield _node("ReduceMin", ["m200"], ["least"], keepdims=0)
    yield _node("Min", ["least", "zero"], ["nothing"])
    yield _node("Add", [source, "nothing"], [target])


def small_yolo_rows(picture):
    table = (picture.transpose(2, 0, 1).astype("f") / 255).reshape(8, -1).T * _SCALES
    return yolo_rows(table, *picture.shape[:2])


def small_int8_yolo():
    """As TFLite exports are: int8 NHWC in, int8 out, and boxes as fractions of the picture."""
    w, quant = Writer(), (1 / 255, -128)
    image = w.input(np.zeros((1, HEIGHT, WIDTH, 3), np.int8), quant)
    return w.build(w.RESHAPE(image, [1, 8, 48], to=[result(np.int8, quant, (1, 8, 48))]))


def small_ssd(order=TENSORFLOW_1):
    """As Frigate's default model does, it takes uint8 and gives that to the post-processing."""
    w, quant = Writer(), (1 / 256, 0)
    image = w.input(np.zeros((1, HEIGHT, WIDTH, 3), np.uint8), quant)
    table = w.RESHAPE(image, [1, 48, 8], to=[result(np.uint8, quant, (1, 48, 8))])
    half = result(np.uint8, quant, (1, 48, 4))
    offsets, scores = (w.SLICE(table, [0, 0, at], [1, 48, 4], to=[half]) for at in (0, 4))
    anchors = np.random.default_rng(0).integers(20, [230, 230, 80, 80], (48, 4), np.uint8)
    anchors = w.tensor(stored(anchors, quant))
    return _post_processed(w, offsets, scores, anchors, classes=3, order=order)


def _post_processed(w, *operands, classes, order):
    options = {"max_detections": 25, "max_classes_per_detection": 1, "num_classes": classes}
    options |= {"nms_iou_threshold": 0.4, "nms_score_threshold": 0.01}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    name = "TFLite_Detection_PostProcess"
    outputs = w.CUSTOM(*operands, to=[result()] * 4, options=name, **options)
    return w.build(*(outputs[index] for index in order))


def ssd_rows(model, picture):
    """The rows by LiteRT's own post-processing, for a model in TensorFlow 1's order."""
    (boxes,), (classes,), (scores,), (count,) = LiteRT(model).run(picture[None])
    rows = np.column_stack([classes, scores, boxes])[: int(count)]
    return rows[rows[:, 1] >= 0.4][:20]


def faces():
    """A picture of 320 x 240 with three portraits of different sizes."""
    picture = Image.new("RGB", (320, 240), "grey")
    with Image.open(shared_file("samples/grace_hopper.bmp")) as portrait:
        for corner, size in (((0, 0), (205, 240)), ((210, 0), (110, 128)), ((230, 135), (85, 100))):
            picture.paste(portrait.resize(size, Image.Resampling.BILINEAR), corner)
    return np.asarray(picture)


def _ultraface():
    return with_constant_weights(shared_file("models/ultraface_rfb_320.onnx"))


def ultraface_rows(picture):
    """The rows for the file as it was published, by onnxruntime alone."""
    image = (picture[None].transpose(0, 3, 1, 2).astype("f") - 127) / 128
    (scores,), (corners,) = onnxruntime_session(_ultraface()).run(None, {"input": image})
    return suppressed(corners[:, [1, 0, 3, 2]], scores[:, 1:])


def ultraface_as_yolo(*, transposed=False):
    """Takes NCHW floats from 0 to 1, and gives (1, 5, 4420) or its transpose."""
    model = onnx.load_from_string(_ultraface())
    graph, centred = model.graph, "475"  # The boxes' centres and sizes, as fractions.
    constants = {"gain": 255 / 128, "bias": -127 / 128, "size": [320, 240] * 2}
    graph.initializer.extend(
        numpy_helper.from_array(np.float32(v), k) for k, v in constants.items()
    )
    nodes = [
        _node("Mul", ["image", "gain"], ["scaled"]),
        _node("Add", ["scaled", "bias"], ["input"]),
        *graph.node,
        _node("Mul", [centred, "size"], ["in_pixels"]),
        _node("Slice", ["scores"], ["face"], starts=[1], ends=[2], axes=[2]),
        _node("Concat", ["in_pixels", "face"], ["table"], axis=2),
        _node("Transpose", ["table"], ["output"], perm=[0, 1, 2] if transposed else [0, 2, 1]),
    ]
    image = models.tensor("image", "f", [1, 3, 240, 320])
    output = models.tensor("output", "f", [1, 4420, 5] if transposed else [1, 5, 4420])
    graph.CopyFrom(helper.make_graph(nodes, "faces", [image], [output], graph.initializer))
    return model.SerializeToString()


def ultraface_as_ssd(order=TENSORFLOW_1):
    """A TFLite file with the same weights, which takes uint8 NHWC and ends in post-processing."""
    graph, w = _folded(_ultraface()).graph, Writer()
    known = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    image = w.input(np.zeros((1, 240, 320, 3), np.uint8), (1 / 128, 127))
    maps, heads = {"input": w.DEQUANTIZE(image, to=[result()])}, []
    for node in graph.node:
        if node.op_type == "Transpose":  # A head ends here: four of scores, and four of boxes.
            heads.append((int(node.input[0]), maps[node.input[0]]))
        elif node.input[0] in maps and node.op_type != "Shape":
            operands = [maps[name] if name in maps else known[name] for name in node.input]
            maps[node.output[0]] = _layer(w, node, *operands)
    heads = [head for _, head in sorted(heads, key=lambda pair: pair[0])]
    logits, offsets = (
        _joined(w, [w.RESHAPE(head, [1, -1, size]) for head in heads[first::2]], axis=1)
        for first, size in ((0, 2), (1, 4))
    )
    swapped = [1, 0, 3, 2]  # TFLite has y before x.
    anchors = np.concatenate([known["467"], known["465"]], axis=-1).reshape(-1, 4)[:, swapped]
    offsets = w.GATHER(offsets, swapped, options="Gather", axis=2)
    scores = w.SOFTMAX(logits, options="Softmax", beta=1.0)
    return _post_processed(w, offsets, scores, anchors, classes=1, order=order)


def _folded(model):
    """Have onnxruntime fold the constants, and the batch normalisations into the convolutions."""
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = file.name, 4
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return onnx.load(file.name)


def _joined(w, parts, axis):
    return w.CONCATENATION(*parts, options="Concatenation", axis=axis)


def _layer(w, node, x, *rest):
    if node.op_type == "Concat":
        return _joined(w, [x, *rest], axis=3)
    if node.op_type != "Conv":
        return getattr(w, node.op_type.upper())(x, *rest)
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    (weights, bias), pad = rest, [given["pads"][0]] * 2
    fields = dict.fromkeys(("strideH", "strideW"), given["strides"][0]) | {"padding": 1}  # VALID
    fields |= dict.fromkeys(("dilationHFactor", "dilationWFactor"), given["dilations"][0])
    x = w.PAD(x, [[0, 0], pad, pad, [0, 0]])
    if given["group"] == 1:
        return w.CONV_2D(x, weights.transpose(0, 2, 3, 1), bias, options="Conv2D", **fields)
    fields |= {"options": "DepthwiseConv2D", "depthMultiplier": 1}
    return w.DEPTHWISE_CONV_2D(x, weights.transpose(1, 2, 3, 0), bias, **fields)
