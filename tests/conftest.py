import json
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from shardwright.launch import command
from shardwright.launch.local import warm_up
from tests.support import SMALL_RUN, Result, make_documents

os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _warm_ranks(tmp_path_factory):
    """Ranks are forked from one process that has imported everything, which saves seconds on each."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    warm_up(["shardwright.recipes.pretrain", "pytest", "tests.support"])


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A JSON Lines file of made-up documents."""
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in make_documents(60)))
    return path


@pytest.fixture
def call(monkeypatch, capsys, tmp_path):
    """Call a command's `main` in `tmp_path`, without the seconds that a new interpreter costs."""
    monkeypatch.chdir(tmp_path)

    def call(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return Result(1, out, err + code) if isinstance(code, str) else Result(code, out, err)

    return call


@pytest.fixture
def train(call, text):
    """`train.py` on a very small model. Later overrides win. The run's folder is `tmp_path / name`."""

    def train(name, *overrides, ok=True):
        result = call(command.main, *SMALL_RUN, f"data.path={text}", f"run.dir={name}", *overrides)
        assert (result.code == 0) == ok, result.err
        assert ok or "Traceback" not in result.err
        return result

    return train
