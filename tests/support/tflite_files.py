"""Writes TFLite files, with LiteRT's own schema classes."""

import copy
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers


@dataclass
class Slot:
    """A tensor of the file: ``input``, ``constant``, ``variable``, ``inner`` or ``result``.

    One that is ``within`` an operator only holds a quant. ``fields`` are set on it as they are.
    """

    role: str
    array: np.ndarray
    quant: tuple | None = None
    axis: int = 0
    fields: dict | None = None


def given(array, quant=None, **fields):
    return Slot("input", np.asarray(array), quant, fields=fields)


def stored(array, quant=None, axis=0, **fields):
    return Slot("constant", np.asarray(array), quant, axis, fields)


def variable(*shape):
    return Slot("variable", np.zeros(shape, np.float32))


def result(dtype=np.float32, quant=None, shape=(), **fields):
    """LiteRT works the shape out."""
    return Slot("result", np.zeros(shape, dtype), quant, fields=fields)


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
    vars(tensor).update(slot.fields or {})
    return tensor


def _operator(model, name, inputs, outputs, options=None, /, **fields):
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.version = fields.pop("version", 2 if name == "BROADCAST_TO" else 1)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operator.opcodeIndex, operator.inputs, operator.outputs = (
        len(model.operatorCodes),
        inputs,
        outputs,
    )
    model.operatorCodes.append(code)
    if name == "CUSTOM":
        encoded = fields.get("encoded") or flexbuffers.Dumps(fields)
        code.customCode, operator.customOptions = options, list(encoded)
    elif options:
        table = getattr(schema, f"{options}OptionsT")(**fields)
        if kind := getattr(schema.BuiltinOptions, f"{options}Options", 0):
            operator.builtinOptionsType, operator.builtinOptions = kind, table
        else:
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{options}Options")
            operator.builtinOptions2 = table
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
    within = [index for index, slot in enumerate(slots) if slot.role == "within"]
    model.subgraphs[0].operators[0].intermediates = within
    return model, [slot.array for slot in slots if slot.role == "input"]


class Writer:
    """Writes a model call by call: ``w.ADD(x, array)`` adds a node, and gives its result.

    A result is declared as ``to`` says, or else like the first operand.
    """

    def __init__(self):
        self.model = model_of([], [])
        self._graph, self.inputs = self.model.subgraphs[0], []

    def tensor(self, operand):
        if isinstance(operand, schema.TensorT):
            return operand
        self._graph.tensors.append(_tensor(_as_slot(operand), len(self._graph.tensors), self.model))
        return self._graph.tensors[-1]

    def _indices(self, operands):
        return [-1 if x is None else self._graph.tensors.index(self.tensor(x)) for x in operands]

    def _like(self, tensor):
        self._graph.tensors.append(twin := copy.copy(tensor))
        twin.name, twin.buffer, twin.sparsity = f"tensor{len(self._graph.tensors)}", 0, None
        return twin

    def input(self, array, quant=None, **fields):
        self.inputs.append(np.asarray(array))
        self._graph.inputs += self._indices([given(array, quant, **fields)])
        return self._graph.tensors[-1]

    def __getattr__(self, name):
        def add(*operands, to=None, options=None, **fields):
            inputs = self._indices(operands)
            to = [self._graph.tensors[inputs[0]]] if to is None else to
            made = [self.tensor(x) if isinstance(x, Slot) else self._like(x) for x in to]
            node = _operator(self.model, name, inputs, self._indices(made), options, **fields)
            self._graph.operators.append(node)
            return made[0] if len(made) == 1 else made

        return add

    def subgraph(self, build, *like):
        """Add a subgraph with inputs like these tensors, and give its index.

        ``build`` takes the inputs, and gives the list of outputs.
        """
        outer, self._graph = self._graph, schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self._graph)
        index, inputs = len(self.model.subgraphs) - 1, list(map(self._like, like))
        self._graph.inputs = self._indices(inputs)
        self._graph.outputs, self._graph = self._indices(build(*inputs)), outer
        return index

    def build(self, *outputs):
        self._graph.outputs = self._indices(outputs)
        return pack(self.model)


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
