import pytest

from tests.support.site import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def start(serve, site):
    """Starts a daemon with these models, and gives it with a client."""

    def start(settings=None, **contents):
        site.install(**contents)
        daemon = serve(config=site.config, low_yields=False, **settings or {})
        daemon.expects_tracebacks = any(isinstance(each, str) for each in contents.values())
        return daemon, daemon.connect(name="test")

    return start
