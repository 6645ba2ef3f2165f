"""Writes TFLite files, with LiteRT's own schema classes."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers


@dataclass
class Slot:
    """A tensor of the file: ``input``, ``constant``, ``variable``, ``inner`` or ``result``."""

    role: str
    array: np.ndarray
    quant: tuple | None = None
    axis: int = 0


def given(array, quant=None):
    return Slot("input", np.asarray(array), quant)


def stored(array, quant=None, axis=0):
    return Slot("constant", np.asarray(array), quant, axis)


def variable(*shape):
    return Slot("variable", np.zeros(shape, np.float32))


def result(dtype=np.float32, quant=None, shape=()):
    """LiteRT works the shape out."""
    return Slot("result", np.zeros(shape, dtype), quant)


def _as_slot(operand):
    if isinstance(operand, Slot):
        return operand
    return stored(operand if isinstance(operand, np.ndarray) else np.int32(operand))


def _tensor(slot, index, model):
    tensor = schema.TensorT()
    tensor.name, tensor.shape = f"{slot.role}{index}", list(slot.array.shape)
    tensor.type = getattr(schema.TensorType, slot.array.dtype.name.upper())
    tensor.isVariable = slot.role == "variable"
    if slot.role == "constant":
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(slot.array.tobytes(), np.uint8)
    if slot.quant:
        scales, zeros = np.broadcast_arrays(*map(np.atleast_1d, slot.quant))
        tensor.quantization = quant = schema.QuantizationParametersT()
        quant.scale, quant.zeroPoint, quant.quantizedDimension = (
            scales.tolist(),
            zeros.tolist(),
            slot.axis,
        )
    return tensor


def _operator(model, name, inputs, outputs, options=None, **fields):
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.version = 2 if name == "BROADCAST_TO" else 1
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operator.opcodeIndex, operator.inputs, operator.outputs = (
        len(model.operatorCodes),
        inputs,
        outputs,
    )
    model.operatorCodes.append(code)
    if name == "CUSTOM":
        code.customCode, operator.customOptions = options, list(flexbuffers.Dumps(fields))
    elif options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
    return operator


def model_of(slots, operators):
    """For ``pack``. An operator is its name, inputs, outputs, table of options, and fields."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.subgraphs, model.operatorCodes = [graph], []
    graph.tensors = [_tensor(slot, index, model) for index, slot in enumerate(slots)]
    graph.inputs, graph.outputs = (
        [index for index, slot in enumerate(slots) if slot.role == role]
        for role in ("input", "result")
    )
    graph.operators = [_operator(model, *operator, **fields) for *operator, fields in operators]
    return model


def one_operator(name, operands, results=None, options=None, **fields):
    """The model, for ``pack``, and its inputs. ``options`` names the table that has the fields."""
    slots = [_as_slot(operand) for operand in operands if operand is not None]
    places = iter(range(len(slots)))
    inputs = [-1 if operand is None else next(places) for operand in operands]
    slots += results or [result()]
    outputs = [index for index, slot in enumerate(slots) if slot.role == "result"]
    model = model_of(slots, [(name, inputs, outputs, options, fields)])
    return model, [slot.array for slot in slots if slot.role == "input"]


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
