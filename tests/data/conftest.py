from pathlib import Path

import pytest

from shardwright import urls
from shardwright.data import shards
from shardwright.tools import prepare as tool
from tests.data.web import web_server


@pytest.fixture
def prepare(call, tokenizer):
    """`tools/prepare.py` into the folder `out`, with that tokenizer unless the arguments choose one."""

    def prepare(*arguments, out="out", ok=True):
        chosen = [] if {"--tokenizer", "--vocab-size"} & set(arguments) else ["--tokenizer", tokenizer]
        result = call(tool.main, *arguments, "--out", out, *chosen)
        assert (result.code == 0) == ok, result.err
        assert Path(out, "manifest.json").exists() or not ok or "--part" in arguments
        return result

    return prepare


@pytest.fixture
def server(prepare, text, monkeypatch):
    """A web server with the corpus `out`."""
    monkeypatch.setattr(shards, "PAGE_BYTES", 512)
    monkeypatch.setenv(urls.VARIABLE, "")
    prepare(text, "--shard-tokens", 1500)
    with web_server() as server:
        yield server
