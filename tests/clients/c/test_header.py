"""The header compiles wherever it may be included, and the programs of the manual work."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from tests.support import c_programs, models
from tests.support.c_programs import HEADER, SANITIZED, build, running
from tests.support.daemon import TRILANE

ROOT = Path(__file__).resolve().parents[3]
MANUAL = (ROOT / "docs/c.md").read_text()
FUNCTIONS = sorted(set(re.findall(r"^TRL_API [^(]*\b(trilane_\w+)\(", HEADER.read_text(), re.M)))
SETTINGS = {"model": "detector=tests.support.python_models:add"}

EVERY_FUNCTION = f"""
#include <trilane.h>
#include <trilane.h>
typedef void (*Any)(void);
extern Any functions[];
Any functions[] = {{{", ".join(f"(Any){name}" for name in FUNCTIONS)}}};
"""
MACROS = "slots", "signals", "emit", "forever", "None", "Status", "Bool", "min", "max"  # Qt, X11...
BEFORE = {
    "nothing": "",
    "libc": "#include <stdio.h>\n#include <math.h>\n#include <time.h>\n#include <signal.h>",
    "posix": "#define _POSIX_C_SOURCE 200112L\n#include <unistd.h>\n#include <sys/timerfd.h>",
    "gnu": "#undef _GNU_SOURCE\n#define _GNU_SOURCE\n#include <fcntl.h>\n#include <sys/mman.h>",
    "large files": "#define _FILE_OFFSET_BITS 64\n#define _TIME_BITS 64\n#include <stdbool.h>",
    "macros": "\n".join(f"#define {name} (" for name in MACROS),
    "globals": "extern int client, error, size, name, fd, in, out;",
}


def compile_cleanly(compiler, standard, before, *flags, folder):
    if "clang" in compiler and not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (source := folder / ("all.cpp" if "++" in standard else "all.c")).write_text(
        before + EVERY_FUNCTION
    )
    build(compiler, f"-std={standard}", *flags, "-c", source, output=folder / "all.o")


@pytest.mark.parametrize(
    ("compiler", "standard"),
    [("cc", "c99"), ("c++", "c++11"), ("clang", "c99"), ("clang++", "c++20")],
)
def test_every_function_is_optimised_without_a_warning(compiler, standard, tmp_path):
    assert len(FUNCTIONS) > 30
    flags = "-O2 -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -Wcast-qual -Wformat=2 -Wundef"
    compile_cleanly(
        compiler, standard, "#define TRL_WARN_OF_SHADOWS", *flags.split(), folder=tmp_path
    )


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
@pytest.mark.parametrize("compilers", [("cc", "c++"), ("clang", "clang++")], ids=["cc", "clang"])
def test_it_compiles_after_anything(compilers, before, tmp_path):
    for standard in ("c99", "gnu11", "c++11", "c++14", "c++17", "c++20"):
        compiler = compilers["++" in standard]
        compile_cleanly(compiler, standard, before, "-fsyntax-only", folder=tmp_path)


def test_c_and_cpp_files_share_the_message(tmp_path):
    (tmp_path / "fail.c").write_text("#include <trilane.h>\nvoid fail(void) { trilane_run(0); }\n")
    (tmp_path / "main.cpp").write_text(
        '#include <trilane.h>\n#include <cstdio>\nextern "C" void fail();\n'
        "int main() { fail(); std::puts(trilane_message()); }\n"
    )
    part = build("cc", "-std=c99", "-c", tmp_path / "fail.c", output=tmp_path / "fail.o")
    program = build(
        "c++", "-Wold-style-cast", tmp_path / "main.cpp", part, output=tmp_path / "both"
    )
    assert subprocess.check_output([program], text=True) == "the request is NULL.\n"


def test_the_command_prints_the_installed_headers_path():
    path = subprocess.check_output([*TRILANE, "c-header"], text=True).removesuffix("\n")
    assert Path(path).read_text() == (ROOT / "clients/c/trilane.h").read_text()


@pytest.mark.parametrize(("ci", "ending"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_compiler_fails_only_in_ci(ci, ending, monkeypatch):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="compiler") as raised:
        c_programs.require("absent-cc")
    assert raised.type is ending.Exception


def test_the_manual_names_only_what_the_header_has():
    public = HEADER.read_text().partition("The implementation")[0]
    assert set(re.findall(r"(?i)\btrilane_\w+", MANUAL)) <= set(re.findall(r"\w+", public))


@pytest.mark.parametrize("number", range(MANUAL.count("```c\n")))
def test_a_program_of_the_manual_prints_what_it_shows(number, daemon, folder, tmp_path):
    code, shown = re.findall(r"```c\n(.*?)```\s+```text\n(.*?)```", MANUAL, re.DOTALL)[number]
    (tmp_path / "first.c").write_text(code)
    program = build("cc", "-std=c99", *SANITIZED, tmp_path / "first.c", output=tmp_path / "first")
    with running(
        program, cwd=folder, env=os.environ | {"TRILANE_ADDRESS": daemon.address}
    ) as process:
        assert c_programs.finish(process) == shown


def test_the_control_loop_makes_every_move_across_a_restart(serve, tmp_path):
    source, output = ROOT / "examples/control_loop.cpp", tmp_path / "control_loop"
    program = build("c++", "-std=c++11", *SANITIZED, source, output=output)
    state, action = (models.tensor(name, "f", [3]) for name in ("state", "action"))
    gains = np.array([-0.1, -0.2, 0.1], np.float32)
    nodes = [helper.make_node("Mul", ["state", "gains"], ["action"])]
    (policy := tmp_path / "policy.onnx").write_bytes(
        models.build(nodes, [state], [action], gains=gains)
    )
    daemon = serve()
    with running(
        program, policy, 200, env=os.environ | {"TRILANE_ADDRESS": daemon.address}
    ) as loop:
        assert loop.stderr.readline() == "In control.\n"
        daemon.kill()
        assert loop.stderr.readline().startswith("Standing still")
        daemon.start()
        out, errors = loop.communicate(timeout=120)
    assert loop.returncode == 0 and errors.endswith("In control.\n"), errors
    assert out.startswith("200 moves")
    final = np.array(out.split()[-3:], float)
    np.testing.assert_allclose(final, (1 + gains / 10) ** 200, rtol=1e-4)
