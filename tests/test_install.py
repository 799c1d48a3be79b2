"""Installing as a user does, with whatever releases pip chooses today, and the bounds that limit its choice."""

import json
import shutil
import subprocess
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT, column, copy_of_the_checkout, make_documents, python, status

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.mark.parametrize("line", [*PROJECT["dependencies"], *(line for extra in EXTRAS.values() for line in extra)])
def test_a_dependency_has_both_bounds_and_a_tested_release_between_them(line):
    wanted = Requirement(line)
    if {bound.operator for bound in wanted.specifier} == {"=="}:
        assert not wanted.marker.evaluate() or version(wanted.name) in wanted.specifier
        return
    assert {bound.operator for bound in wanted.specifier} == {">=", "<"}
    pins = (pin.split("==") for pin in (ROOT / "constraints.txt").read_text().splitlines() if "==" in pin)
    assert {canonicalize_name(name): pin for name, pin in pins}[canonicalize_name(wanted.name)] in wanted.specifier


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_of_the_checkout(tmp_path_factory.mktemp("clone") / "source")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The tests share it, since torch comes with gigabytes of CUDA's libraries. The one without extras is first."""
    folder = tmp_path_factory.mktemp("venv")
    assert python("-m", "venv", folder).code == 0
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def install(environment, tmp_path, monkeypatch):
    """Install a requirement without constraints, and return what runs its command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "PIP_CONSTRAINT"):
        monkeypatch.delenv(name, raising=False)

    def run(program, *arguments):
        result = python(*arguments, executable=environment / "bin" / program)
        assert result.code == 0, result.err
        return result

    def shardwright(*arguments):
        result = run("shardwright", *arguments)
        assert result.err == ""
        return result.out

    def install(requirement):
        run("pip", "uninstall", "--yes", "shardwright")
        run("pip", "install", requirement)
        assert list(environment.glob("lib/*/site-packages/shardwright/verify/mock/driver.c"))
        return shardwright

    return install


def write_text():
    Path("text.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in make_documents(600)))


@pytest.mark.install
def test_a_clone_without_extras_learns_prepares_and_exports(source, install):
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *step.split()], cwd=source, check=True, capture_output=True)
    shardwright = install(f"git+file://{source}")

    shardwright("train", "+exp=tiny", "train.steps=60", "data.val_tokens=2000", "run.name=tiny")
    losses = column("runs/tiny")
    assert (status("runs/tiny"), losses[-1] < losses[0] - 1) == (("finished", 60), True)
    shardwright("batch", "runs/tiny", "--step=3")
    write_text()
    shardwright("prepare", "text.jsonl", "--out", "corpus", "--vocab-size", 300)
    assert Path("corpus/manifest.json").exists()
    shardwright("convert", "runs/tiny", "release", "--to", "hf", "--no-verify")
    assert Path("release/model.safetensors").exists()


@pytest.mark.install
def test_a_wheel_with_all_extras_trains_plugins_and_exports(source, install, tmp_path):
    assert python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source).code == 0
    wheel = next(tmp_path.glob("*.whl"))
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"shardwright"}
    shardwright = install(
        f"{wheel}[{','.join(EXTRAS.keys() - {'dev', 'flash4'})}]"
    )  # That one takes 700 MB, and needs a GPU.

    write_text()
    shardwright("prepare", "text.jsonl", "--out", "corpus", "--vocab-size", 300)
    short = ["+exp=tiny", "data.path=corpus", "train.steps=3", "data.val_tokens=2000"]
    shardwright("train", *short, "run.name=plain", "train.precision=fp8", "logger=tensorboard")
    assert "transformers" in shardwright("convert", "runs/plain", "release", "--to", "hf")
    shardwright("convert", "runs/plain", "model.gguf", "--to", "gguf")

    shutil.copytree(ROOT / "examples", "mine")
    both = ["plugins=[mine.gated_attention,mine.label_smoothing]", "model.attention=gated", "recipe=label_smoothing"]
    both += [*short, "run.name=tiny"]
    split = ["parallel.tensor=2", "parallel.pipeline=2"]
    shardwright("train", *both, *split, "train.stop_at=2")
    shardwright("train", *both)
    assert status("runs/tiny") == ("finished", 3)
    shardwright("verify", *both, *split)
    shardwright("plan", *both, "--gpus=2")
    shardwright("batch", "runs/tiny", "--step=3", "--plugins", "mine.label_smoothing")
