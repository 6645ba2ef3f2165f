"""The commands and their flags. It imports no command, so that every command starts quickly."""

from __future__ import annotations

import argparse
import typing
from typing import NoReturn

import msgspec

from trilane.runtime import VERSION
from trilane.runtime.config.settings import Settings
from trilane.runtime.text import plain


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, without the usage."""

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
        ("reload", "have the daemon read its installed models again, and wait for that", _report),
        ("demo", "measure urgent latency alone, queued, and preempting", _demo),
        ("run", "run a model once", _run),
        ("inspect", "show what is in a model file", _inspect),
        ("compile", "compile a model ahead of time, to an npubin file", _compile),
        ("profile", "time each step of a model", _profile),
        ("devices", "list what models can run on", _report),
        ("stats", "show what the daemon is doing; fails if it is not healthy", _stats),
        ("top", "watch cores, queues and apps live; q quits", _top),
        ("trace", "record what runs on each core, for Perfetto", _trace),
        ("loadgen", "make load, and measure its latency", _loadgen),
        ("gateway", "serve the models over HTTP and gRPC", _gateway),
        ("frigate", "be a ZeroMQ detector for Frigate", _frigate),
        ("c-header", "print the path of trilane.h, the client for C and C++", lambda _: None),
    ):
        add_options(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def _serve(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each setting. One that is not given is absent from the parsed arguments."""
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
    _add_option(parser, "--seconds", "S", 15.0, "how long to measure")
    _add_json(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    _add_request(parser)
    parser.add_argument("--output", metavar="FILE.npz", help="where to save the outputs")


def _profile(parser: argparse.ArgumentParser) -> None:
    _add_request(parser)
    _add_option(parser, "--runs", "N", 9, "how many runs to time; the median one is shown")
    _add_option(parser, "--top", "N", 20, "how many rows each table has; 0 for all")
    parser.add_argument("--trace", metavar="FILE.json", help="write a trace, for Perfetto")


def _report(parser: argparse.ArgumentParser) -> None:
    _add_address(parser)
    _add_json(parser)


def _add_request(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that describe one request, which ``connecting.one_request`` reads."""
    parser.add_argument("model", metavar="MODEL", help="a file, or the name of an installed model")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="give this once for each input; a model's only input needs no NAME= (default: random)",
    )
    _add_option(parser, "--priority", "PRIORITY", "mid", "low, mid or high")
    parser.add_argument("--timeout-ms", type=float, metavar="MS", help="default: no limit")
    _add_option(parser, "--device", "DEVICE", "auto", "what to run on; see `trilane devices`")
    _add_signature(parser)
    _add_address(parser)
    _add_json(parser)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file")
    _add_signature(parser)
    parser.add_argument("--graph", action="store_true", help="list the nodes too")
    _add_json(parser)


def _compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file")
    _add_signature(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the file to write")


def _stats(parser: argparse.ArgumentParser) -> None:
    _add_address(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the stats as JSON")
    form.add_argument("--prometheus", action="store_true", help="print them as Prometheus metrics")
    form.add_argument(
        "--listen", type=int, metavar="PORT", help="serve the metrics at 127.0.0.1:PORT/metrics"
    )


def _top(parser: argparse.ArgumentParser) -> None:
    _add_address(parser)
    _add_option(parser, "--interval", "S", 1.0, "seconds between screens")
    parser.add_argument("--once", action="store_true", help="print one screen, after one interval")


def _trace(parser: argparse.ArgumentParser) -> None:
    _add_address(parser)
    parser.add_argument("-o", "--output", metavar="FILE.json", required=True, help="where to write")
    _add_option(parser, "--seconds", "S", 5.0, "how long to record")


def _loadgen(parser: argparse.ArgumentParser) -> None:
    """Most flags have no default here, so that those which were given can be told apart."""
    parser.add_argument(
        "model", metavar="MODEL|MIX.toml", help="a model file, an installed model, or a mix file"
    )
    parser.add_argument("--seconds", type=float, metavar="S", help="how long to run (default: 10)")
    parser.add_argument("--seed", type=int, metavar="N", help="seeds Poisson arrivals (default: 0)")
    parser.add_argument(
        "--assert",
        dest="checks",
        action="append",
        default=[],
        metavar="camera.p99<20",
        help="exit with 3 unless it holds; a request that did not finish counts as too slow",
    )
    parser.add_argument(
        "--plot", metavar="FILE.png", help="plot the latencies, and a second of the cores' work"
    )
    parser.add_argument(
        "--trace", metavar="FILE.json", help="write up to 10 s of the cores' work, for Perfetto"
    )
    _add_address(parser)
    _add_json(parser)
    one = parser.add_argument_group("for one model")
    one.add_argument("--rate", type=float, metavar="N", help="requests a second")
    one.add_argument("--arrivals", help="fixed or poisson with --rate; without it, closed")
    one.add_argument(
        "--concurrency", type=int, metavar="N", help="open requests in a closed loop (default: 1)"
    )
    one.add_argument("--priority", help="low, mid or high (default: mid)")
    one.add_argument("--timeout-ms", type=float, metavar="MS", help="inf for none (default: 3000)")
    one.add_argument("--notimode", help="interrupt or polling (default: interrupt)")
    one.add_argument("--device", help="what to run on (default: auto)")
    _add_signature(one)
    one.add_argument(
        "--max-cores", type=int, metavar="N", help="the most cores that its requests hold at once"
    )
    one.add_argument("--max-batch", type=int, metavar="N", help="the most rows that are joined")
    one.add_argument("--name", help="names the stream and its app (default: the model's name)")
    one.add_argument(
        "--input", action="append", metavar="NAME=FILE.npy|NAME=1,128", help="default: random"
    )


def _gateway(parser: argparse.ArgumentParser) -> None:
    _add_option(parser, "--port", "N", 8000, "the port to listen on; 0 for any free one")
    parser.add_argument(
        "--grpc-port",
        type=int,
        metavar="N",
        help="serve gRPC too, on this port; 0 for any free one",
    )
    _add_option(parser, "--host", "HOST", "127.0.0.1", "the address to listen on")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="serve this model beside the installed ones; may be repeated",
    )
    parser.add_argument(
        "--token", help="the bearer token to demand (default: $TRILANE_TOKEN, hidden from `ps`)"
    )
    _add_option(parser, "--max-priority", "PRIORITY", "high", "the highest that callers may use")
    _add_option(parser, "--timeout-ms", "MS", 3000.0, "the timeout of requests that give none")
    _add_option(parser, "--max-body-mb", "N", 64, "the largest request body, in MiB")
    _add_address(parser)


def _frigate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="FILE", required=True, help="the detector's file")
    parser.add_argument(
        "--endpoint",
        metavar="ADDRESS",
        required=True,
        help="where Frigate connects: ipc://PATH or tcp://IP_ADDRESS:PORT",
    )
    _add_option(parser, "--priority", "PRIORITY", "high", "low, mid or high")
    _add_option(parser, "--timeout-ms", "MS", 200.0, "Frigate's request_timeout_ms")
    _add_option(parser, "--device", "DEVICE", "auto", "what to run on; see `trilane devices`")
    _add_address(parser)


def _add_option(
    parser: argparse.ArgumentParser, flag: str, metavar: str, default: float | str, meaning: str
) -> None:
    """Add a flag that takes a value of its default's type, and whose help shows that default."""
    text = f"{meaning} (default: {str(default).removesuffix('.0')})"
    parser.add_argument(flag, type=type(default), default=default, metavar=metavar, help=text)


def _add_signature(parser: argparse._ActionsContainer) -> None:
    meaning = "a signature of a TFLite file (default: the file's first subgraph)"
    parser.add_argument("--signature", metavar="NAME", help=meaning)


def _add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", metavar="DIR", help="directory of the daemon's sockets")


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
