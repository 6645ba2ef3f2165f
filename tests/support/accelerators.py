"""Accelerators that need no hardware: an execution provider and a delegate, both built from C."""

import json
from pathlib import Path

from tests.support import c_programs

ADDER = "AdderExecutionProvider"


def inline(value):
    """A value as TOML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}={inline(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def as_flags(**tables):
    """The values of ``--accelerator`` or ``--model`` for these tables."""
    return [f"{name}={inline(table)}" for name, table in tables.items()]


def on_onnxruntime(provider, **keys):
    return {"backend": "onnxruntime", "provider": provider, **keys}


def build_library(name, folder):
    """Build "provider" or "delegate", and return its path."""
    source = Path(__file__).with_name(f"{name}.c")
    return c_programs.build("cc", "-shared", "-fPIC", source, output=folder / f"lib{name}.so")
