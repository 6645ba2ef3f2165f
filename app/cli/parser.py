"""The commands and their options."""

from __future__ import annotations

import argparse
import typing
from typing import NoReturn

import msgspec

from trilane.runtime import VERSION
from trilane.runtime.settings import Settings
from trilane.runtime.text import plain


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {plain(message)}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trilane",
        description="An inference daemon whose urgent requests suspend running background work.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"trilane {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_options in (
        ("serve", "run the daemon", _serve),
        ("demo", "measure urgent latency alone, queued, and preempting", _demo),
        ("run", "run a model once", _run),
        ("inspect", "show what is in a model file", _inspect),
        ("compile", "compile a model ahead of time, to an npubin file", _compile),
        ("profile", "time each step of a model", _profile),
        ("devices", "list what models can run on", _devices),
        ("stats", "show what the daemon is doing", _stats),
    ):
        add_options(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def _serve(parser: argparse.ArgumentParser) -> None:
    """Each setting is a flag. One that is not given is left out, and so keeps its default."""
    parser.add_argument("--config", metavar="FILE.toml", help="any of the options; flags win")
    for field in msgspec.structs.fields(Settings):
        kind, meta = typing.get_args(field.type)
        flag = "--" + field.name.replace("_", "-")
        shown = (
            "" if field.default in (None, (), msgspec.NODEFAULT) else f" (default: {field.default})"
        )
        style: dict[str, typing.Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            metavar = (meta.extra or {}).get("metavar", "N")
            style = {"type": int if metavar == "N" else str, "metavar": metavar}
            style["action"] = "append" if typing.get_origin(kind) in (dict, tuple) else "store"
        parser.add_argument(flag, default=argparse.SUPPRESS, help=meta.description + shown, **style)


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("urgent", nargs="?", metavar="URGENT_MODEL", help="default: a ResNet-18")
    parser.add_argument(
        "background", nargs="?", metavar="BACKGROUND_MODEL", help="default: a ResNet-50"
    )
    parser.add_argument(
        "--seconds", type=float, default=15.0, metavar="S", help="time to measure for (default: 15)"
    )
    _add_json(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    _add_request(parser)
    parser.add_argument("--output", metavar="FILE.npz", help="where to save the outputs")


def _profile(parser: argparse.ArgumentParser) -> None:
    _add_request(parser)
    parser.add_argument(
        "--runs", type=int, default=9, metavar="N", help="of which the median is shown (default: 9)"
    )
    parser.add_argument(
        "--top",
        type=int,
        default=20,
        metavar="N",
        help="rows of each table; 0 for all (default: 20)",
    )
    parser.add_argument("--trace", metavar="FILE.json", help="write a trace, for Perfetto")


def _devices(parser: argparse.ArgumentParser) -> None:
    _add_address(parser)
    _add_json(parser)


def _add_request(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file, or the name of an installed model")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="once for each input; a model's only input needs no NAME=. With none: random inputs",
    )
    parser.add_argument("--priority", default="mid", help="low, mid or high (default: mid)")
    parser.add_argument("--timeout-ms", type=float, metavar="MS", help="default: no limit")
    parser.add_argument("--device", default="auto", help="default: auto")
    _add_address(parser)
    _add_json(parser)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--graph", action="store_true", help="list the nodes too")
    _add_json(parser)


def _compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="FILE", required=True)


def _stats(parser: argparse.ArgumentParser) -> None:
    _add_address(parser)
    _add_json(parser)


def _add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", metavar="DIR", help="directory of the daemon's sockets")


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
