"""The product as a user meets it: the first experiment, and two megatron-core releases."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from shardwright.data.corpus import open_corpus
from shardwright.tools import prepare
from tests.support import ROOT, SMALL_RUN, column, python, status


@pytest.mark.slow
@pytest.mark.longest
def test_the_tiny_experiment_learns_far_more_than_token_frequencies(tmp_path):
    result = python(ROOT / "train.py", "+exp=tiny", "data.cache_dir=cache", cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    corpus = open_corpus(str(next(tmp_path.glob("cache/corpus-*/manifest.json")).parent))
    shares = np.unique(corpus.read(0, corpus.tokens), return_counts=True)[1] / corpus.tokens
    assert column(tmp_path / "runs/tiny", "val_loss")[-1] < -(shares * np.log(shares)).sum() - 2.5


@pytest.mark.versions
def test_a_checkpoint_resumes_under_the_other_megatron_core(call, train, text):
    interpreters = [sys.executable, os.environ["OTHER_PYTHON"]]
    ask = "from importlib.metadata import version; print(version('megatron-core'))"
    assert len({python("-c", ask, executable=each).out for each in interpreters}) == 2
    assert call(prepare.main, text, "--out", "corpus", "--vocab-size", 300).code == 0
    train("whole", "data.path=corpus")

    layouts = [["parallel.tensor=2"], ["parallel.pipeline=2", "parallel.data=2"], []]
    for turn, layout in enumerate(layouts):
        arguments = [*SMALL_RUN, "data.path=corpus", "run.dir=run", f"train.stop_at={2 * turn + 2}", *layout]
        result = python(ROOT / "train.py", *arguments, executable=interpreters[turn % 2])
        assert (result.code, result.err) == (0, "")
    assert status(Path("run")) == ("finished", 6)
    assert column("run") == pytest.approx(column("whole"), abs=1e-5)
