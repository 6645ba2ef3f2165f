"""``trilane c-header``: print the path of the installed client for C and C++."""

from __future__ import annotations

import argparse
import importlib.resources


def main(_: argparse.Namespace) -> int:
    print(importlib.resources.files("trilane.clients.c") / "trilane.h")
    return 0
