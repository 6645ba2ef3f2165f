"""Compares the core, with and without its passes, with LiteRT."""

import pytest

from tests.support.real_models import LiteRT
from tests.workers.compute.models import Core, assert_close, run_unoptimised
from trilane.runtime.errors import NotSupportedError


def check(model, *requests, tolerance=1e-5, reference=True):
    """Each request is a list of inputs. LiteRT gets a new interpreter for each."""
    core = Core(model)
    for inputs in requests:
        expected = LiteRT(model, reference=reference, like=inputs).run(*inputs)
        assert_close(core.run(*inputs), expected, tolerance)
        assert_close(run_unoptimised(model, *inputs), expected, tolerance)
    return core


def refusal(model, error=NotSupportedError):
    with pytest.raises(error) as caught:
        Core(model)
    return str(caught.value)
