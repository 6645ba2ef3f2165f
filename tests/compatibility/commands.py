"""Describing the command line, the settings, and what config and mix files parse to."""

import argparse
import importlib
import importlib.util
import re

import msgspec

from tests.compatibility.facts import values_of
from trilane.cli.mix_file import plan_from
from trilane.cli.parser import build_parser


def describe_commands(parser=None):
    """Each command's arguments and flags, with their types and defaults."""
    parser = parser or build_parser()
    facts, required, position = {}, [], 0
    for action in _actions_of(parser):
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                facts |= describe_commands(command)
            continue
        position += not action.option_strings
        names = action.option_strings or [f"argument {position}"]
        facts |= {f"{parser.prog} {name}": _describe_action(action) for name in names}
        required += names[-1:] if action.required else []
    return {f"{parser.prog} requires": ", ".join(required) or "nothing"} | facts


def _actions_of(parser):
    """argparse shows a parser's actions only to its formatter."""
    found = []

    class Collector(argparse.HelpFormatter):
        def add_usage(self, usage, actions, groups, prefix=None):
            found.extend(actions)

    parser.formatter_class = Collector
    parser.format_usage()
    return found


def _describe_action(action):
    words = ["switch" if action.nargs == 0 else (action.type or str).__name__]
    if re.search("Append|Extend", type(action).__name__):
        words.append("repeatable")
    if action.default not in (None, argparse.SUPPRESS):
        words.append(f"default {action.default!r}")
    return ", ".join(words)


def settings_of(*flags):
    """The settings, as a map, with which ``trilane serve`` would start."""
    # The first release has its commands directly in trilane.cli.
    package = "cli.commands" if importlib.util.find_spec("trilane.cli.commands") else "cli"
    serve = importlib.import_module(f"trilane.{package}.serve")
    return msgspec.to_builtins(serve.settings_from(build_parser().parse_args(["serve", *flags])))


def mix_of(path):
    """The load, as a map, that ``trilane loadgen`` would make."""
    plan = plan_from(build_parser().parse_args(["loadgen", str(path)]))
    return {
        "seconds": plan.seconds,
        "seed": plan.seed,
        "assert": [list(check) for check in plan.checks],
        "stream": [msgspec.structs.asdict(stream) for stream in plan.streams],
    }


def describe_settings():
    return {name: repr(default) for name, default in settings_of().items()}


def describe_files(folder):
    """What each TOML file in a folder parses to. Those with "mix" in their name are mixes."""
    facts = {}
    for path in sorted(folder.glob("*.toml")):
        parsed = mix_of(path) if "mix" in path.stem else settings_of("--config", str(path))
        facts |= values_of(parsed, path.stem)
    return {name: value.replace(str(folder), "FOLDER") for name, value in facts.items()}
