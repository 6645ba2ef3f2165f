"""Apps in processes of their own."""

import contextlib
import subprocess
import sys
import textwrap

PRELUDE = """
import os, sys
import numpy as np, trilane
"""


@contextlib.contextmanager
def script(code, *arguments, prefix=(), **options):
    """The running process, with text pipes. It is killed at the end, if it is still there."""
    command = [*prefix, sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*command, *map(str, arguments)], text=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(code, *arguments, **options):
    """What a script prints. It must end well, and say nothing on stderr."""
    with script(code, *arguments, **options) as process:
        out, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (0, ""), err
    return out


def next_line(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()
