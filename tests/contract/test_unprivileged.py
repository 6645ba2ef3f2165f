"""Clause 10: the scheduling contract again, for an ordinary user."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.users import as_user

HERE = Path(__file__)


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without privileges")
@pytest.mark.daemon
@pytest.mark.timeout(600)
def test_the_contract_holds_for_a_user_who_is_not_root():
    clauses = ["priority", "stopping", "notimode", "overload", "host", "subprocesses"]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chmod(home, 0o777)
        command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
        # The other devices add time, and need no privilege that the core does not.
        command += ["-k", "not (onnxruntime or litert or python or killpg)"]
        done = subprocess.run(
            [*as_user(54321), *command, *(HERE.with_name(f"test_{c}.py") for c in clauses)],
            cwd=home,
            env=os.environ | {"HOME": home, "TMPDIR": home, "XDG_RUNTIME_DIR": home},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout.splitlines()[-1]
