"""What a test does when a tool that it needs is not installed."""

import os

import pytest


def give_up(reason):
    """Skip the test. In CI, which installs every tool, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
