"""The fitted law, the shipped sweep, and muP."""

import re
from pathlib import Path

import numpy as np
import pytest

from shardwright.errors import UserError
from shardwright.report.scaling import ScalingPoint, fit_scaling_law
from shardwright.tools import report
from tests.support import column, rows, stored_tensors

SIZES = [1e8, 2e8, 4e8, 8e8]
UNTIED = "model.share_embeddings_and_output_weights=false"


def true_loss(parameters):
    return 1.7 + 400 * parameters**-0.3


def test_a_known_law_is_found_and_its_interval_covers_the_truth_about_as_often_as_it_says():
    law = fit_scaling_law([ScalingPoint(n, 20 * n, true_loss(n)) for n in SIZES], None)
    assert law.predict(3.2e9)[0] == pytest.approx(true_loss(3.2e9), rel=1e-6)
    assert "loss = 1.7 + " in law.describe()[0] and "^-0.3," in law.describe()[0]
    assert "With 3.2B parameters and 64B tokens" in law.describe()[1]
    draw, covered = np.random.default_rng(1), 0
    for _ in range(40):
        _, low, high = fit_scaling_law(
            [ScalingPoint(n, 1e9, true_loss(n) * draw.normal(1, 0.003)) for n in SIZES], None
        ).predict(3.2e9)
        covered += low < true_loss(3.2e9) < high
        assert high - low < 0.3 * low
    assert covered >= 32


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([ScalingPoint(n, 1e9, true_loss(n)) for n in SIZES[:3]], "at least 4 sizes"),
        ([ScalingPoint(n, 1e9 if n != 2e8 else 3e9, true_loss(n)) for n in SIZES], "tokens are equal"),
        ([ScalingPoint(n, 1e9, 9 - true_loss(n)) for n in SIZES], "does not fall"),
    ],
)
def test_runs_that_no_law_fits_are_refused(sizes, message):
    with pytest.raises(UserError, match=message):
        fit_scaling_law(sizes, None)


def test_the_report_counts_parameters_and_takes_the_best_run_of_a_size(train, call):
    for width in (8, 16, 24, 32):
        train(f"runs/{width}", f"model.hidden_size={width}", "model.num_layers=1")
    train("runs/idle", "model.num_layers=1", "optim.lr=0")
    out = call(report.main, "runs", "--scaling", "1e5").out
    count = sum(x.numel() for name, x in stored_tensors("runs/32", 6).items() if name.startswith("weight"))
    floor, factor = map(float, re.search(rf"loss = (\S+) \+ (\S+) × \(N / {count / 1000:.3g}k\)", out).groups())
    assert floor + factor == pytest.approx(column("runs/32", "val_loss")[-1], rel=0.02)
    assert "With 100k parameters and 768 tokens" in out
    assert "With 100k parameters" in Path("report.html").read_text()
    train("runs/longer", "train.seq_length=32")
    assert "one law cannot fit" in call(report.main, "runs", "--scaling").err


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_under_mup_activations_keep_their_size_from_width_64_to_512(train, optimizer):
    def sizes(width, *settings):
        shape = (
            f"model.hidden_size={width}",
            f"model.ffn_hidden_size={width}",
            f"model.num_attention_heads={width // 16}",
        )
        name = f"{width}{len(settings)}"
        settings += ("model.num_layers=1", "model.num_query_groups=null", UNTIED, f"optim.name={optimizer}")
        settings += ("optim.eps=1e-8", "optim.lr=0.003", "train.micro_batch_size=8", "train.health_every=6")
        train(name, *shape, *settings)
        return rows(name)[-1]["activation_rms/0"]

    base = sizes(64)
    assert 1 / 1.5 < sizes(512, "optim.mup_base_width=64") / base < 1.5
    assert sizes(512) / base > 3


def test_mup_needs_an_output_layer_of_its_own(train):
    tied = "model.share_embeddings_and_output_weights=true"
    assert f"set {UNTIED}" in train("run", tied, "optim.mup_base_width=16", ok=False).err
