import contextlib

import pytest

from tests.support.frigate import Bridge


@pytest.fixture
def start():
    """Starts ``trilane frigate`` for a daemon, which need not be up."""
    with contextlib.ExitStack() as stack:
        yield lambda daemon, model, **options: stack.enter_context(
            Bridge(daemon.address, model, **options)
        )
