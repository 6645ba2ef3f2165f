"""What must be known of a TFLite file to run it on LiteRT: its tensors, and the state it keeps."""

from __future__ import annotations

import msgspec

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.protocol.records import Variables
from trilane.runtime.tensors import DTYPES, EDGE_DTYPES, Quant, TensorSpec, to_variable, zeros_of
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.importers.from_tflite.file import File, FileTensor
from trilane.workers.compute.importers.from_tflite.ports import Names, Port, state_pairs

_WITHHELD = (
    'LiteRT gives no access to them. Load it with device="core", which either carries them or '
    "says what it lacks for this model."
)


class Usage(msgspec.Struct):
    """What a worker must know to run a file, which it does not parse. Tensors go by index."""

    inputs: list[int]
    outputs: list[int]
    shapes: list[tuple[int, ...]] | None
    """The inputs' shapes, unless one is dynamic. What the file stores in its place may not work."""
    has_variable_tensors: bool
    hidden: list[int]
    """The variable tensors that only a step of a session takes and gives."""
    variables: Variables | None
    keeps_state: bool
    """Whether a run leaves state behind that only a new interpreter is rid of."""
    memories: dict[int, int]
    """The steps that each state of an SVDF remembers."""


def usage_of(file: File, inputs: list[Port], outputs: list[Port]) -> Usage:
    main, hidden = file.main, _hidden_ports(file, inputs, outputs)
    inner = [graph for graph in file.subgraphs.values() if graph.index]
    is_dynamic = any(-1 in main.tensors[index].signature for index in main.inputs)
    return Usage(
        inputs=[port.tensor for port in inputs],
        outputs=[port.tensor for port in outputs],
        shapes=None if is_dynamic else [tuple(main.tensors[x.tensor].shape) for x in inputs],
        has_variable_tensors=any(x.is_variable for x in main.tensors),
        hidden=[port.tensor for port in hidden],
        variables=_variables(file, hidden),
        keeps_state=bool(_repeated_operators(file) & {"ASSIGN_VARIABLE", "HASHTABLE_IMPORT"})
        or any(x.is_variable for graph in inner for x in graph.tensors),
        memories={
            x.inputs[4]: shape[-1]
            for x in main.operators
            if x.name == "SVDF"
            and len(x.inputs) == 5
            and (shape := main.tensors[x.inputs[2]].shape)
        },
    )


def _hidden_ports(file: File, inputs: list[Port], outputs: list[Port]) -> list[Port]:
    """Find the variable tensors that a run reads before anything has given them a value."""
    main, hidden, seen = file.main, [], {-1, *(port.tensor for port in inputs)}
    for operator in main.operators:
        first = (index for index in dict.fromkeys(operator.inputs) if index not in seen)
        hidden += [index for index in first if main.tensors[index].is_variable]
        seen.update(operator.inputs, operator.outputs)
    names = Names(name for port in inputs + outputs for name in (port.name, *port.aliases))
    return [Port(index, names.add(main.tensor_name(index)), []) for index in hidden]


def _variables(file: File, hidden: list[Port]) -> Variables | None:
    tensors = [file.main.tensors[port.tensor] for port in hidden]
    if "ASSIGN_VARIABLE" in _repeated_operators(file) or any(x.type not in DTYPES for x in tensors):
        return Variables(obstacle=_WITHHELD)
    if not any(x.is_variable or x.type == "resource" for x in file.main.tensors):
        return None
    specs = (spec_of(port, x, x.shape) for port, x in zip(hidden, tensors, strict=True))
    return Variables(tuple(to_variable(x, zeros_of(x)) for x in specs), state_pairs(file))


def withholds_state(source: ModelSource) -> bool:
    """Whether a model keeps state that LiteRT's interface gives no way to read and to set."""
    from trilane.workers.compute.importers.from_tflite.parser import parse

    return "ASSIGN_VARIABLE" in _repeated_operators(parse(source.data, source.max_nesting))


def _repeated_operators(file: File) -> set[str]:
    """Name the operators that are not only in the subgraph of a ``CALL_ONCE``."""
    operators = [operator for graph in file.subgraphs.values() for operator in graph.operators]
    repeated = {0, *(i for x in operators if x.name != "CALL_ONCE" for i in x.callees())}
    return {x.name for index in repeated for x in file.subgraphs[index].operators}


def spec_of(port: Port, tensor: FileTensor, shape: list[int] | None) -> TensorSpec:
    if tensor.type not in (*EDGE_DTYPES, "string"):
        raise NotSupportedError(
            f"its {port.name!r} is of the type {tensor.type}, which a request cannot carry."
        )
    sizes = [None if size < 0 else size for size in (tensor.signature if shape is None else shape)]
    quantised = len(tensor.scales) == 1 and tensor.scales[0]
    quant = Quant(tensor.scales[0], (tensor.zero_points or [0])[0]) if quantised else None
    dtype = EDGE_DTYPES.get(tensor.type, bytes)
    return TensorSpec(port.name, sizes, dtype, quant=quant, aliases=port.aliases)
