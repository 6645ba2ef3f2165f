"""The config file of ``trilane serve``, and how flags combine with it."""

import re
from pathlib import Path

import msgspec
import pytest

from trilane import InvalidArgumentError
from trilane.cli.commands.serve import settings_from
from trilane.cli.parser import build_parser
from trilane.runtime.config.settings import Settings

ROOT = Path(__file__).resolve().parents[3]
CLEAN = 'cores = 2\nlow_yields = false\nlog_level = "info"\n[user_priority]\nroot = "high"\n'
EXPECTED = Settings(cores=2, low_yields=False, log_level="info", user_priority={"root": "high"})


@pytest.fixture
def settings(tmp_path):
    def parse(content, *flags):
        path = tmp_path / "trilane.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return settings_from(build_parser().parse_args(["serve", "--config", str(path), *flags]))

    return parse


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("_", "-"),
        CLEAN.replace("info", "INFO").replace("high", "High").rstrip(),
        "# Notre caméra\n\n" + CLEAN.replace(" = ", "\t=\t"),
    ],
)
def test_a_file_as_people_save_it(settings, content):
    assert settings(content) == EXPECTED


def test_flags_win(settings):
    flags = "--cpus", "0", "--low-yields", "--user-priority", "7=low"
    changes = {"cores": None, "cpus": "0", "low_yields": True}
    priorities = {"root": "high", "7": "low"}
    assert settings(CLEAN, *flags) == msgspec.structs.replace(
        EXPECTED, **changes, user_priority=priorities
    )


def test_a_relative_address_is_relative_to_the_file(settings, tmp_path):
    assert settings('address = "run"').address == str(tmp_path / "run")
    assert settings('address = "/run/x"').address == "/run/x"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("max_client = 3", "unknown setting 'max_client'. Did you mean 'max_clients'?"),
        ("[serve]\ncores = 1", "unknown setting 'serve'"),
        ('cores = "2"', "bad setting 'cores': expected int, got '2'"),
        ("max_clients = 0", "bad setting 'max_clients': expected int >= 1, got 0"),
        ("low_yields = 1", "bad setting 'low_yields': expected bool, got 1"),
        ('max_priority = "urgent"', "expected low, mid or high, got 'urgent'"),
        ('log_level = "loud"', "expected debug, info, warning or error, got 'loud'"),
        ("[user_priority]\ncores = 2", "bad setting 'user_priority'"),
        ('cores = 1\ncpus = "0"', "give cores or cpus, not both"),
        ("drain-ms = 1\ndrain_ms = 2", "'drain_ms' is given twice"),
        ("[model]\nm = 'nope.onnx'", "'model.m': '"),
        (
            "[model]\nm = 'nope.onnx'",
            "nope.onnx' does not exist. Give a path from this file's folder",
        ),
        ("model = 5", "bad setting 'model': expected a table, got 5"),
        ("power = 'max'", "expected save, balanced or boost, got 'max'"),
        ("cores: 2", "is not valid TOML: Expected '=' after a key in a key/value pair (at line 1"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("#" * 2**21, "1 MiB at most"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(settings, tmp_path, content, complaint):
    with pytest.raises(InvalidArgumentError) as caught:
        settings(content)
    assert str(caught.value).startswith(f"{tmp_path}/trilane.toml: ")
    assert complaint in str(caught.value)


def test_a_missing_file_is_named():
    with pytest.raises(InvalidArgumentError, match=r"nope\.toml: cannot be read: No such file"):
        settings_from(build_parser().parse_args(["serve", "--config", "nope.toml"]))


def test_the_daemon_obeys_its_file(serve, tmp_path):
    (tmp_path / "c.toml").write_text("max_clients = 1")
    daemon = serve(config=tmp_path / "c.toml")
    daemon.connect()
    with pytest.raises(RuntimeError, match="max_clients"):
        daemon.connect()


def test_the_example_has_every_setting_and_shows_the_true_defaults(settings):
    text = (ROOT / "examples" / "trilane.toml").read_text()
    assert set(re.findall(r"^#? ?\[?(\w+)(?: = |\]$)", text, re.M)) >= {*Settings.__struct_fields__}
    assert settings(text) == Settings()


def test_the_manual_lists_every_setting_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/daemon.md").read_text(), re.M))
    for field in msgspec.structs.fields(Settings):
        if isinstance(field.default, int | str):
            assert rows[field.name].strip('`"') == str(field.default).lower()
        else:
            assert field.name in rows
