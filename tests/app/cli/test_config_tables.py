"""The tables of ``[accelerator]`` and ``[model]``, in a file, in flags and from Python."""

import pytest

from tests.support.site import Site
from trilane import InvalidArgumentError
from trilane.cli.commands.serve import settings_from
from trilane.cli.parser import build_parser
from trilane.runtime.config.accelerators import Accelerator
from trilane.runtime.config.settings import InstalledModel, parse_settings

CUDA = 'backend="onnxruntime", provider="CUDAExecutionProvider"'
GPU = Accelerator(backend="onnxruntime", provider="CUDAExecutionProvider")


def from_flags(*flags):
    return settings_from(build_parser().parse_args(["serve", *map(str, flags)]))


def test_a_files_paths_start_at_its_folder_and_flags_add_to_it(tmp_path):
    (tmp_path / "m.onnx").touch()
    (config := tmp_path / "c.toml").write_text(f"""
        [accelerators]
        own = {{{CUDA}, library="lib/own.so", options={{device-id=1, fast=true}}}}
        near = {{backend="litert", delegate="./near.so"}}
        bare = {{backend="litert", provider="libedgetpu.so.1"}}
        [model.long]
        source = "m.onnx"
        device = "own"
        max-batch = 8
    """)
    flags = f"--accelerator=gpu={{{CUDA}}}", '--model=code={source="a:b", max_batch=2}'
    settings = from_flags("--config", config, *flags)
    own, near, bare, gpu = settings.accelerator.values()
    assert (own.library, own.options) == (f"{tmp_path}/lib/own.so", {"device-id": 1, "fast": True})
    assert (near.provider, bare.provider, gpu) == (f"{tmp_path}/./near.so", "libedgetpu.so.1", GPU)
    assert settings.model == {
        "long": InstalledModel(source=f"{tmp_path}/m.onnx", device="own", max_batch=8),
        "code": InstalledModel(source="a:b", max_batch=2),
    }


def test_python_may_give_paths_and_functions(tmp_path):
    settings = parse_settings({"model": {"a": {"source": tmp_path}, "b": {"source": from_flags}}})
    assert [x.source for x in settings.model.values()] == [str(tmp_path), f"{__name__}:from_flags"]


def test_a_file_whose_name_looks_like_a_table_is_still_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "{a=1}").touch()
    assert from_flags("--model=m={a=1}").model == {"m": "{a=1}"}


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        (f"accelerator=gpu={{{CUDA}, slot=2}}", "'accelerator.gpu.slot'. Did you mean 'slots'"),
        (f"accelerator=gpu={{{CUDA}, slots=65}}", "'accelerator.gpu.slots'.*64, got 65"),
        (f"accelerator=gpu={{{CUDA}, auto='yes'}}", "'accelerator.gpu.auto': expected bool"),
        (f"accelerator=gpu={{{CUDA}, options={{a=[1]}}}}", "'accelerator.gpu.options.a'"),
        (f"accelerator=gpu={{{CUDA}, delegate='x'}}", "'accelerator.gpu.provider' is given twice"),
        (f"accelerator=auto={{{CUDA}}}", "'auto' is taken"),
        (f"accelerator=litert={{{CUDA}}}", "'litert' is taken"),
        ("accelerator=gpu={backend='core'}", "'accelerator.gpu.backend': 'core'"),
        ("accelerator=gpu={backend='litert'}", "'accelerator.gpu.provider' is missing"),
        ("accelerator=gpu={backend='own', library='x'}", "'accelerator.gpu.library'"),
        ("accelerator=gpu={slots=1}", "'accelerator.gpu.backend' is missing"),
        ("accelerator=gpu={backend=litert}", "no TOML table.*single quotes"),
        ("accelerator=gpu=cuda", "'accelerator.gpu': expected a table"),
        ("model=m={device='gpu'}", "'model.m.source' is missing"),
        ("model=m={source='m', max_batch=0}", "'model.m.max_batch'"),
        ("model=m={source='m', batch=2}", "Did you mean 'max_batch'"),
    ],
)
def test_a_bad_table_is_refused_by_its_key(flag, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        from_flags(f"--{flag}")


def test_a_reload_reports_a_changed_accelerator(serve, tmp_path):
    site = Site(tmp_path)
    site.configure(f"accelerator.gpu = {{{CUDA}, options={{limit=0.5}}}}")
    client = serve(config=site.config, accelerator=f"other={{{CUDA}}}").connect()
    assert client.reload()["need_restart"] == []
    site.configure(f"accelerator.gpu = {{{CUDA}, slots=2}}")
    assert client.reload()["need_restart"] == ["accelerator"]
