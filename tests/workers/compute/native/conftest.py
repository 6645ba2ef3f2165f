import pytest

pytest.register_assert_rewrite(f"{__package__}.checking")


@pytest.fixture(autouse=True)
def _emulator(request):
    """A test that has a machine as its parameter needs that machine's emulator."""
    if "machine" in request.fixturenames:
        request.getfixturevalue("machine").require()
