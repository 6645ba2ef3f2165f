"""``trilane inspect``: show a model file's tensors and operators, and whether it can run."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

import msgspec

from trilane.cli.model_file import ModelFile
from trilane.cli.render.tables import print_json, print_section
from trilane.runtime import npubin
from trilane.runtime.config.files import blaming
from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.runtime.system.shm import format_size
from trilane.runtime.tensors import Signature, to_wire
from trilane.runtime.text import plain
from trilane.workers.compilation.notes import read_notes
from trilane.workers.compute.importers import listing

_SPEC_KEYS = ["name", "dtype", "shape", "layout", "quant"]
_SHOWN_CHARS = 100


def main(arguments: argparse.Namespace) -> int:
    with blaming(f"cannot inspect {arguments.model!r}"):
        file = ModelFile(arguments.model, arguments.signature)
        report = _describe(file, with_nodes=arguments.graph)
    if arguments.json:
        print_json(report)
    else:
        _print_report(report)
    return 0


def _describe(file: ModelFile, *, with_nodes: bool) -> dict[str, Any]:
    kind, nodes = listing.list_nodes(file.data, Settings().max_model_nesting)
    report: dict[str, Any] = {"format": kind, "bytes": len(file.data), "unsupported": None}
    report["operators"] = dict(Counter(node.operator for node in nodes).most_common())
    try:
        runs: tuple[str, Signature] | None = "core", file.compile()[0]
    except (NotSupportedError, InvalidModelError) as error:
        report["unsupported"], runs = str(error), file.try_engines()
        if not runs and isinstance(error, InvalidModelError):
            raise
    report["runs_on"] = runs and runs[0]
    for side, specs in runs[1]._asdict().items() if runs else ():
        report[side] = [msgspec.structs.asdict(to_wire(spec)) for spec in specs]
    report["signatures"] = file.signatures()
    report["metadata"] = read_notes(file.data).metadata
    if kind == "npubin":
        container = npubin.read(file.data)
        report["header"] = container.versions | container.fields
        report["extended_bytes"] = len(container.extended)
        report["profile"] = container.profile and container.profile._asdict()
    if with_nodes:
        report["nodes"] = [node._asdict() for node in nodes]
    return report


def _print_report(report: dict[str, Any]) -> None:
    print(f"{report['format']}, {format_size(report['bytes'])}")
    why, device = report["unsupported"], report["runs_on"]
    print(plain(f"It cannot run: {why}") if why else "It runs on the core.")
    if why and device:
        print(plain(f"That holds for the core alone: the device {device!r} runs it."))
    print_section(["signature"], [[name] for name in report["signatures"]])
    for side in ("input", "output"):
        specs = report.get(f"{side}s", ())
        keys = _SPEC_KEYS + (["aliases"] if any(spec["aliases"] for spec in specs) else [])
        cells = (spec | {"aliases": ", ".join(spec["aliases"]) or None} for spec in specs)
        print_section([side, *keys[1:]], [[row[key] for key in keys] for row in cells])
    values = [(key, _abridged(value)) for key, value in report["metadata"].items()]
    print_section(["metadata", "value"], values)
    print_section(["operator", "count"], list(report["operators"].items()))
    header = report.get("header", {})
    print_section(["header field", "value"], [(key, _in_use(header, key)) for key in header])
    if profile := report.get("profile"):
        counts = ", ".join(f"{len(table)} {name}" for name, table in profile.items())
        print(f"\nIts profile tables have {counts}; --graph lists them.")
    nodes = [
        [node["name"], node["operator"], ", ".join(node["inputs"]), ", ".join(node["outputs"])]
        for node in report.get("nodes", ())
    ]
    print_section(["node", "operator", "inputs", "outputs"], nodes)


def _abridged(value: str) -> str:
    if len(value) <= _SHOWN_CHARS:
        return value
    return f"{value[:_SHOWN_CHARS]}… (--json has all {len(value):,} characters)"


def _in_use(header: dict[str, Any], key: str) -> object:
    """Return a field of an npubin header. A list is cut to the length that its count gives."""
    if not isinstance(header[key], list):
        return header[key]
    (count,) = (name for name in header if name.endswith("_num") and key.startswith(name[:-3]))
    return header[key][: header[count]]
