"""The objects that users pickle, and how to tell that one has loaded whole."""

import dataclasses
import enum
import pickle

import msgspec
import numpy as np

import trilane
from tests.compatibility.facts import values_of
from tests.support import models
from trilane import backend


def samples(client):
    """One of each kind, by its public name."""
    model = client.load(models.sum_and_difference(), priority="high", timeout_ms=None)
    spec = trilane.TensorSpec("image", [None, 8, 8, 3], "uint8", "NHWC", (0.5, 128))
    profile = model.profile(models.X, models.X)
    exported = (getattr(trilane, name) for name in trilane.__all__)
    errors = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, Exception)]
    return {
        "Result": model.run(models.X, 2 * models.X),
        "TensorSpec": spec,
        "TensorInfo": trilane.TensorInfo(
            layout="NHWC", dtype="uint8", quant=(0.5, 128), model_layout="NCHW"
        ),
        "Profile": profile,
        "Device": client.devices()[0],
        "Verdict": client.supported_operations(models.add())[0],
        "Signature": backend.Signature((spec,), model.outputs),
        "enums": [*trilane.Priority, *trilane.NotiMode, *trilane.DropMode, *trilane.RequestStatus],
        "errors": [kind(f"a message of {kind.__name__}.") for kind in errors],
    }


def describe_pickles(folder):
    """Load each pickle in a folder, and list the class and every public value of what it holds."""
    facts = {}
    for path in sorted(folder.glob("*.pickle")):
        facts |= values_of(_state(pickle.loads(path.read_bytes())), path.stem)
    return facts


def _state(value):
    if isinstance(value, np.ndarray):
        return {"dtype": str(value.dtype), "values": value.tolist()}
    if isinstance(value, np.dtype):
        return f"dtype {value}"
    if isinstance(value, enum.Enum):
        return f"{_class_of(value)}.{value.name}"
    if type(value) in (list, tuple):
        return [_state(item) for item in value]
    if not (names := _fields(value)):
        return value
    state = {"class": _class_of(value)} | {name: _state(getattr(value, name)) for name in names}
    return state | ({"outputs": _state(list(value))} if isinstance(value, trilane.Result) else {})


def _fields(value):
    if isinstance(value, Exception):
        return "args", "code"
    if isinstance(value, msgspec.Struct):
        return value.__struct_fields__
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
    return value._fields if isinstance(value, tuple) else ()


def _class_of(value):
    """The public name of a value's class, which must be the very class that is exported."""
    kind = type(value)
    for module in (trilane, backend):
        if getattr(module, kind.__name__, None) is kind:
            return f"{module.__name__}.{kind.__name__}"
    return kind.__name__
