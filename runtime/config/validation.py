"""Checking the options that people write, with errors that name the key and the fix."""

from __future__ import annotations

import difflib
import enum
import typing
from collections.abc import Mapping
from typing import Literal, TypeVar

import msgspec

from trilane.runtime.errors import InvalidArgumentError

_Options = TypeVar("_Options", bound=msgspec.Struct)


def respell(
    given: Mapping[str, object], synonyms: Mapping[str, str], within: str = ""
) -> dict[str, object]:
    """Replace each key's hyphens by underscores, and each synonym by the real name."""
    options: dict[str, object] = {}
    for key, value in given.items():
        name = synonyms.get(key, str(key).replace("-", "_"))
        if name in options:
            raise InvalidArgumentError(f"setting {within + name!r} is given twice.")
        options[name] = value
    return options


def convert(given: Mapping[str, object], kind: type[_Options], within: str = "") -> _Options:
    """Build a struct from options, or raise an error that names the bad key.

    A value that is one of a few words may be in any letter case, or be an enum's member.
    Errors put ``within`` in front of a key, which is how they name the table that it is in.
    """
    choices = {field.encode_name: _choices(field.type) for field in msgspec.structs.fields(kind)}
    for key in sorted(given.keys() - choices.keys()):
        close = difflib.get_close_matches(key.lower(), choices, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(choices)}."
        raise InvalidArgumentError(f"unknown setting {within + key!r}. {hint}")
    try:
        return msgspec.convert({k: _word(v) if choices[k] else v for k, v in given.items()}, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace("`", "").partition(" - at $.")
    if (key := where.partition("[")[0]) not in given:
        missing = problem.removeprefix("Object missing required field ")
        raise InvalidArgumentError(
            f"bad settings: {problem}."
            if missing == problem
            else f"the setting {within + missing!r} is missing."
        )
    if "enum" in problem:
        problem = f"Expected {', '.join(choices[key][:-1])} or {choices[key][-1]}"
    expected = problem.partition(", got")[0].replace(" | null", "").replace(" | ", " or ")
    expected = expected.replace("object", "a table").replace("array", "a list")
    raise InvalidArgumentError(
        f"bad setting {within + key!r}: {expected[0].lower()}{expected[1:]}, "
        f"got {given[key]!r:.200}."
    )


def _choices(kind: object) -> list[str]:
    """Return the words of every ``Literal`` within a type."""
    if typing.get_origin(kind) is Literal:
        return list(typing.get_args(kind))
    return [choice for inner in typing.get_args(kind) for choice in _choices(inner)]


def _word(value: object) -> object:
    """Lower the case of a word, of an enum member's name, or of each value in a table."""
    if isinstance(value, Mapping):
        return {str(key): _word(inner) for key, inner in value.items()}
    word = value.name if isinstance(value, enum.Enum) else value
    return word.lower() if isinstance(word, str) else word
