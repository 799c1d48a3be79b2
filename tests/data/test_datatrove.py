"""The documented path from datatrove to a corpus."""

import os
import random
from pathlib import Path

import pytest

from tests.data.support import json_lines, texts_of
from tests.support import ROOT, python


@pytest.mark.runtimes
def test_what_datatrove_keeps_becomes_the_corpus(prepare):
    draw = random.Random(0)
    words = "the of and with that river harbour swallow lantern orchard winter carries opens follows quiet".split()  # noqa: SIM905
    good = [" ".join(draw.choices(words, k=400)) + "." for _ in range(5)]
    Path("raw").mkdir()
    Path("raw/web.jsonl").write_text(json_lines([*good, "Click here!", good[2] + " Share this page."]))
    example = ROOT / "examples/filter_with_datatrove.py"
    result = python(example, "raw", "clean", executable=os.environ["DATATROVE_PYTHON"])
    assert result.code == 0, result.err
    prepare("clean/kept")
    assert sorted(text.removesuffix(" Share this page.") for text in texts_of(Path("out"))) == sorted(good)
