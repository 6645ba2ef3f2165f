"""Compiling and running programs that use the C client."""

import contextlib
import importlib.resources
import shutil
import subprocess
from pathlib import Path

from tests.support.scripts import next_line
from tests.support.tools import give_up

HEADER = Path(str(importlib.resources.files("trilane.clients.c") / "trilane.h"))
STRICT = ["-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZED = ["-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def require(compiler):
    """Skip the test if the compiler is missing. In CI that is a failure."""
    if not shutil.which(compiler):
        give_up(f"needs the compiler {compiler}, as from Debian's package g++")


def build(compiler, *arguments, output):
    """The compiler's output. It must have nothing to say."""
    require(compiler)
    command = [compiler, *STRICT, "-I", HEADER.parent, *arguments, "-o", output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return output


@contextlib.contextmanager
def running(*command, **options):
    """The process, with text pipes. It is killed at the end, if it is still there."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """The rest of its output. It must end well, with no word from a sanitizer."""
    process.stdin.close()
    process.stdin = None
    out, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, ""), errors
    return out


@contextlib.contextmanager
def paused(process, line):
    """Wait until a case has printed this line, and let it go on after the block."""
    assert next_line(process) == line
    yield
    print(file=process.stdin, flush=True)
