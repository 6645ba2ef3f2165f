import pytest

from tests.support.stateful_models import EMPTY_LOG, JOURNAL


@pytest.fixture
def journal(client):
    return client.model("journal", timeout_ms=None)


@pytest.fixture
def session(journal):
    with journal.session(state=JOURNAL, initial=EMPTY_LOG) as session:
        yield session
