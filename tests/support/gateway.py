"""A real ``trilane gateway``, on a free port of the loopback interface."""

import contextlib
import re
import subprocess
import tempfile

from tests.support.daemon import TRILANE, flags
from tests.support.waiting import PATIENCE_S


@contextlib.contextmanager
def gateway(address, preexec_fn=None, **options):
    """Its process, with ``port``, and with ``grpc_port`` if that option is given, as 0.

    It must end well on SIGTERM, and log no traceback. After that it has its ``log``.
    """
    command = [*TRILANE, "gateway", f"--address={address}", "--port=0", *flags(options)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
            preexec_fn=preexec_fn,
        ) as process,
    ):
        try:
            process.ready_line = process.stdout.readline()
            if process.ready_line:
                ports = dict(re.findall(r"(\w+)://\S+:(\d+)", process.ready_line))
                process.port = int(ports["http"])
                process.grpc_port = int(ports["grpc"]) if "grpc" in ports else None
                yield process
                process.terminate()
            status = process.wait(PATIENCE_S)
        finally:
            process.kill()
        log.seek(0)
        text = process.log = log.read()
    assert status == 0 and "Traceback" not in text, text


def openai_client(process, kind="OpenAI", **options):
    """One of the ``openai`` package's clients. It does not retry, so that each error shows."""
    import openai  # That takes a second, which most users of this module need not spend.

    options = {"api_key": "unused", "max_retries": 0} | options
    return getattr(openai, kind)(base_url=f"http://127.0.0.1:{process.port}/v1", **options)
