"""Lists of facts about a release, which are stored as lines of ``name: value``."""

from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
each_release = pytest.mark.parametrize(
    "release", sorted(HERE.glob("release*")), ids=lambda folder: folder.name
)


def write(path, facts):
    lines = (f"{name}: {value}" if value else name for name, value in facts.items())
    path.write_text("".join(f"{line}\n" for line in lines))


def read(path):
    return dict(line.partition(": ")[::2] for line in path.read_text().splitlines())


def assert_none(breaks):
    breaks = list(breaks)
    assert not breaks, "\n".join(["What the release promised has changed:", *breaks])


def assert_kept(recorded, today):
    """Fail, naming each recorded fact that is gone or has another value."""
    assert recorded
    assert_none(
        f"{name} was {value}, and is {today[name]}" if name in today else f"{name} is gone"
        for name, value in recorded.items()
        if today.get(name) != value
    )


def keys_of(value, path):
    """The path of every key in nested maps and lists, such as ``stats.workers[].pid``."""
    found = {}
    if isinstance(value, dict):
        for key, inner in value.items():
            found |= {f"{path}.{key}": ""} | keys_of(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            found |= keys_of(inner, f"{path}[]")
    return found


def values_of(value, path):
    """Every value in nested maps, by its path. A list of maps counts as a map by position."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {path: repr(list(value) if isinstance(value, tuple) else value)}
    found = {}
    for key, inner in value.items():
        found |= values_of(inner, f"{path}.{key}")
    return found
