"""``trilane inspect``: show a model file's tensors and operators, and whether it can run."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

import msgspec

from trilane.cli.files import blaming
from trilane.cli.model_file import ModelFile
from trilane.cli.render.tables import print_json, print_section
from trilane.runtime import npubin
from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import NotSupportedError
from trilane.runtime.system.shm import format_size
from trilane.runtime.tensors import to_wire
from trilane.runtime.text import plain
from trilane.workers.compute.importers import listing

_SPEC_KEYS = ["name", "dtype", "shape", "layout", "quant"]


def main(arguments: argparse.Namespace) -> int:
    with blaming(f"cannot inspect {arguments.model!r}"):
        report = _describe(ModelFile(arguments.model), with_nodes=arguments.graph)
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
        for side, specs in file.compile()[0]._asdict().items():
            report[side] = [msgspec.structs.asdict(to_wire(spec)) for spec in specs]
    except NotSupportedError as error:
        report["unsupported"] = str(error)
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
    print(
        plain(f"It cannot run: {report['unsupported']}")
        if report["unsupported"]
        else "It runs on the core."
    )
    for side in ("input", "output"):
        rows = [[spec[key] for key in _SPEC_KEYS] for spec in report.get(f"{side}s", ())]
        print_section([side, *_SPEC_KEYS[1:]], rows)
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


def _in_use(header: dict[str, Any], key: str) -> object:
    """Return a field of an npubin header. A list is cut to the length that its count gives."""
    if not isinstance(header[key], list):
        return header[key]
    (count,) = (name for name in header if name.endswith("_num") and key.startswith(name[:-3]))
    return header[key][: header[count]]
