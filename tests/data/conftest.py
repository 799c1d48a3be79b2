from pathlib import Path

import pytest

from shardwright.tools import prepare as tool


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
