"""The commands of the README and the tutorial, with little text and a tenth of the steps."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from shardwright.__main__ import COMMANDS
from tests.convert.families import reload, save_model
from tests.support import ROOT, column, copy_of_the_checkout, make_documents, python, status

_STEP = re.compile(r'(steps(?:: |=\[?)|stop_at=|every: |"step": |--step |step_)(\d+)')


def shortened(commands):
    return _STEP.sub(lambda match: match[1] + str(int(match[2]) // 10).zfill(8 * (match[1] == "step_")), commands)


def blocks_of(page):
    return re.findall(r"^```sh\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_readme(call, text):
    blocks = [shortened(block).splitlines() for block in blocks_of("README.md")]
    first, second = ([shlex.split(line, comments=True) for line in block] for block in blocks)
    # CI runs `make test` itself, and test_product.py the whole of the run that `make train` starts.
    assert first == [["make", "train"], ["make", "test"]]
    planned = subprocess.run(["make", "--dry-run", "train"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "/bin/python train.py +exp=tiny\n" in planned.stdout

    assert second.pop(0) == ["source", ".venv/bin/activate"]
    for program, name, *arguments in second:
        assert program == "shardwright"
        little = [f"data.path={text}", "data.cache_dir=cache"] if "+exp=tiny" in arguments else []
        result = call(importlib.import_module(COMMANDS[name][0]).main, *arguments, *little)
        assert result.code == 0, result.err
    assert column("runs/demo", "step") == list(range(1, 21))
    assert Path("release/model.safetensors").exists()


@pytest.mark.runtimes
@pytest.mark.skipif(not shutil.which("apt-get"), reason="the text comes from Debian's packages")
def test_the_tutorial_fetches_its_text(tmp_path):
    (tmp_path / "lists/partial").mkdir(parents=True)  # its own lists, since the machine may have none
    (tmp_path / "apt.conf").write_text(f'Dir::State::Lists "{tmp_path}/lists"; Dir::Cache "{tmp_path}";\n')
    commands = "apt-get update\n" + blocks_of("docs/tutorial.md")[0]
    environment = os.environ | {"APT_CONFIG": str(tmp_path / "apt.conf")}
    subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, check=True, timeout=300)
    assert all(any((tmp_path / "text" / name).rglob("*.txt")) for name in ("linux", "python"))


def installed_wheel(folder):
    """A new environment with this checkout in it. It borrows this one's dependencies, without the editable install."""
    source, environment = copy_of_the_checkout(folder / "source"), folder / "venv"
    assert python("-m", "venv", environment).code == 0
    assert python("-m", "pip", "install", "--no-deps", source, executable=environment / "bin/python").code == 0
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    return environment


@pytest.mark.runtimes
def test_the_tutorial(tmp_path):
    """From an installed wheel."""
    environment, week = installed_wheel(tmp_path), tmp_path / "week"
    blocks = blocks_of("docs/tutorial.md")[1:]
    for name, package in [("linux", "asyncio"), ("python", "email")]:
        source = Path(sysconfig.get_path("stdlib"), package)
        shutil.copytree(source, week / "text" / name, ignore=shutil.ignore_patterns("__pycache__"))

    printed, variables = [], ""
    for commands in blocks:
        done = subprocess.run(
            ["bash", "-ec", variables + shortened(commands)],
            cwd=week,
            env=os.environ | {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, commands + done.stdout + done.stderr
        assert not re.search("Traceback|Warning", done.stderr)
        printed.append(done.stdout)
        variables += "".join(re.findall(r"^\w+=\(.*\)\n", commands, re.MULTILINE))

    runs = week / "runs"
    assert "because of its STOP file" in (runs / "base/train.log").read_text()
    assert column(runs / "base", "step") == list(range(1, 101))
    assert [status(path.parent)[0] for path in runs.rglob("status.json")] == ["finished"] * 2
    assert all(text in (week / "report.html").read_text() for text in ("<h2>Tasks", "stage 2 (anneal) begins"))
    # Both programs give one answer, and the model ends it. After a tenth of the pretraining, it need not be right.
    ours, *_, theirs = printed[-1].strip().splitlines()
    assert theirs == f"{ours} [end of text]"
    assert len(ours.split()) > 1
    assert "cut off" not in done.stderr


@pytest.mark.slow
def test_the_page_on_extending_a_context(call, text, tokenizer):
    """With a tiny model of nine heads, a 512th of each length, and few steps."""
    shape = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 16}
    unscaled = {"rope_type": "default", "rope_theta": 100000.0}  # This is SmolLM2's.
    save_model("llama", Path("model"), tokenizer, vocab_size=300, rope_parameters=unscaled, **shape)
    Path("raw").mkdir()
    for seed, name in enumerate(("books", "web", "held_out")):
        Path("raw", name).write_text("\n<|endoftext|>\n".join(make_documents(20, seed)))
    page = "".join(blocks_of("docs/long-context.md")).replace("$model", "model").replace("steps=400", "steps=20")
    page = re.sub(r"(length[= ]|positions=)(\d+)", lambda match: f"{match[1]}{int(match[2]) // 512}", page)
    settings = re.search(r"long=\((.*?)\n\)", page, re.DOTALL)[1].replace("\n", " ")
    for line in re.findall(r"^shardwright (.*)", page.replace('"${long[@]}"', settings), re.MULTILINE):
        name, *arguments = shlex.split(line)
        result = call(importlib.import_module(COMMANDS[name][0]).main, *arguments)
        assert result.code == 0, result.err
    config = reload("release").config
    assert (config.rope_parameters["rope_type"], config.rope_parameters["factor"]) == ("yarn", 4)
    assert config.max_position_embeddings == 64
