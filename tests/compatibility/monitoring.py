"""Describing what a busy daemon reports, and what its gateway answers."""

import contextlib
import http.client
import json
import subprocess

import msgpack
import numpy as np
import zmq
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.facts import HERE, keys_of
from tests.support import models
from tests.support.daemon import TRILANE
from tests.support.gateway import gateway
from tests.support.waiting import PATIENCE_S, reaches, until
from trilane import RequestStatus

SETTINGS = {
    "model": [f"{name}=tests.support.python_models:{name}" for name in ("add", "sleep")],
    "import_path": HERE.parents[1],
    "cache_mb": 0,
}
"""The settings of the daemons that are recorded, and of those that are compared with them."""
AN_HOUR_MS = np.float32(3_600_000)

_INFERENCE = {"inputs": [{"name": "x", "shape": [4], "datatype": "FP32", "data": [0, 1, 2, 3]}]}


def describe_reports(daemon):
    """The keys of the stats and of both kinds of trace, and the metrics with their labels."""
    with daemon.connect(name="compatibility") as client:
        add = client.load(models.add(), priority="high", timeout_ms=None)
        job = client.model("sleep").submit(AN_HOUR_MS, timeout_ms=None)

        def trace_a_suspension():
            reaches(job, RequestStatus.RUNNING)
            first = _ask(daemon, "trace")["next"]
            add.run(models.X)
            trace = _ask(daemon, f"trace {first}")
            return trace["spans"] and trace["running"] and trace

        trace = until(trace_a_suspension, "a trace has spans that ended and one that runs")
        _command(daemon, "trace", "--seconds=0.2", f"--output={daemon.folder}/trace.json")
        return {
            **keys_of(_ask(daemon, "stats"), "stats"),
            **keys_of(trace, "trace"),
            **keys_of(json.loads((daemon.folder / "trace.json").read_text()), "trace file"),
            **_metrics(_command(daemon, "stats", "--prometheus")),
        }


def describe_burst(daemon):
    """The keys of the stats that only an open burst shows. The daemon needs two cores."""
    with daemon.connect() as client, client.model("add").burst():
        return keys_of(_ask(daemon, "stats")["bursts"], "stats.bursts")


def _ask(daemon, question):
    with zmq.Context() as context, context.socket(zmq.REQ) as sock:
        sock.linger, sock.rcvtimeo = 0, PATIENCE_S * 1000
        sock.connect(f"ipc://{daemon.address}/stats")
        sock.send_string(question)
        return msgpack.unpackb(sock.recv())


def _command(daemon, *arguments):
    command = [*TRILANE, *arguments, f"--address={daemon.address}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _metrics(text):
    facts = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            facts[f"metric {sample.name}"] = family.type
            facts |= {f"metric {sample.name}{{{label}}}": "" for label in sample.labels}
    return facts


def describe_routes(daemon, routes):
    """The status with which a gateway answers each route, and the keys of its JSON."""
    facts = {}
    with gateway(daemon.address, timeout_ms=PATIENCE_S * 1000) as process:
        for route in routes:
            method, path = route.format(name="add", version=1).split()
            connection = http.client.HTTPConnection("127.0.0.1", process.port, timeout=PATIENCE_S)
            with contextlib.closing(connection):
                connection.request(method, path, json.dumps(_INFERENCE) if "infer" in path else "")
                answer = connection.getresponse()
                facts[route] = str(answer.status)
                facts |= keys_of(json.loads(answer.read() or "null"), f"{route} answer")
    return facts
