"""The table and the page, of run folders in every state."""

import json
import re
import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from shardwright.report.curves import LATE_BY_LAYER, WORST_LAYER, curves_of
from shardwright.report.ranking import rank_runs
from shardwright.report.runs import read_run
from shardwright.report.table import print_table
from shardwright.tools import report
from shardwright.training.run_folder import RunFolder
from tests.data.support import json_lines
from tests.support import ANY_LENGTH, FOUR_LAYERS, column, make_documents, rows
from tests.training.tasks import write_tasks


@pytest.fixture(autouse=True)
def _keep_sigpipe_ignored():
    """The command restores its default, with which a later test's closed pipe would end pytest."""
    yield
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def make_run(path, state="finished", losses=(3.0, 2.0), val_loss=None, reason="", first=1, **config):
    folder = Path(path)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"run": {"name": folder.name}, "seed": 0} | config))
    rows = [{"step": step, "loss": loss, "tokens": 100 * step} for step, loss in enumerate(losses, first)]
    if val_loss:
        rows[-1]["val_loss"] = val_loss
    RunFolder(folder).set_status(state, len(rows), reason)
    if rows:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def heights(self, kind):
        """Return the heights of the points of every such line or band, as shares of its chart."""
        rest = [
            self.tags[n:]
            for n, (_, attributes) in enumerate(self.tags)
            if attributes.get("class", "").endswith(f" {kind}")
        ]
        paths = [next(attributes["d"] for tag, attributes in tags if tag == "path") for tags in rest]
        axes = next(attributes for tag, attributes in self.tags if tag == "rect")  # which the lines are clipped to
        top, height = float(axes["y"]), float(axes["height"])
        return [[1 - (float(y) - top) / height for y in re.findall(r"[\d.]+", path)[1::2]] for path in paths]


def test_runs_are_ranked_with_their_failures_and_the_settings_that_differ(tmp_path, capsys):
    traceback = "rank 1 failed:\nTraceback (most recent call last):\n  File x\nRuntimeError: out of memory"
    folders = [
        make_run(tmp_path / "waits", "stopped", (), optim={"lr": 0.5}),
        make_run(tmp_path / "crashed", "failed", (None,), reason=traceback, optim={"lr": 0.4}),
        make_run(tmp_path / "early", "running", val_loss=1.0, optim={"lr": 0.3}, logger={"project": "a"}),
        make_run(tmp_path / "worse", val_loss=2.5, optim={"lr": 0.2}, logger={"project": "b"}),
        make_run(tmp_path / "fork", val_loss=2.25, first=1000, optim={"lr": 0.1}),
        make_run(tmp_path / "diverged", val_loss=0.5, optim={"lr": 0.6}),
        tmp_path / "gone",
    ]
    RunFolder(folders[5]).add_metrics({"step": 3, "loss": float("inf"), "val_loss": float("nan")})
    with (folders[2] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 0.')
    print_table(folders)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "run state step val loss loss tokens/s optim.lr",
        "fork finished 1,001 2.2500 2.0000 - 0.1",
        "worse finished 2 2.5000 2.0000 - 0.2",
        "diverged finished 3 - - - 0.6",
        "early running 2 1.0000 2.0000 - 0.3",
        "crashed failed 1 - - - 0.4",
        "gone missing 0 - - - -",
        "waits stopped 0 - - - 0.5",
        "",
        "crashed failed: rank 1 failed: RuntimeError: out of memory",
    ]


def test_of_many_settings_a_run_lists_those_in_which_it_departs_from_most(call):
    usual = dict.fromkeys("abcd", 1)
    for name, model in (("x", usual), ("y", usual), ("z", dict.fromkeys(usual, 2))):
        make_run(f"runs/{name}", model=model, seed=ord(name))
    out = call(report.main, "runs").out
    assert re.search(r"^x .* -  seed=120$", out, re.MULTILINE)
    for text in (out, Page().text):
        assert "model.a=2 model.b=2 model.c=2 model.d=2 seed=122" in text
        assert "a run has model.a=1 model.b=1 model.c=1 model.d=1\n" in text


def test_a_real_run_has_every_chart_and_its_own_figures(call, train):
    train("run", "moe=mixtral", FOUR_LAYERS, "eval.every=2", "train.health_every=3")
    result = call(report.main, "run")
    assert f"{column('run', 'val_loss')[-1]:.4f}  {column('run')[-1]:.4f}" in result.out
    text, last = Page().text, rows("run")[-1]
    for title in ("Training loss", "Validation loss", "Learning rate", "Throughput", "expert's load", "Slowest rank"):
        assert title in text
    for key in ("loss", "grad_norm", "lr", "tokens_per_s", "val_loss", "data_wait"):
        assert f"run: ends at {last[key]:.5g}; highest" in text
    for kind in ("grad_norm", "weight_norm", "update_norm", "activation_rms", "attention_logit"):
        values = [last[f"{kind}/{layer}"] for layer in range(4)]
        assert f"ends at {max(values):.5g}; highest" in text
        assert f"highest {max(values):.5g} at layer {values.index(max(values))}" in text


def test_sweeps_are_found_two_levels_down_and_each_run_is_listed_once(call):
    for path in ("runs/alone", "runs/sweep/a", "runs/sweep/b", "runs/alone/inner", "runs/too/deep/down"):
        make_run(path)
    Path("runs/notes.txt").touch()
    out = call(report.main, "runs", "runs/sweep/../sweep/a").out
    assert re.findall(r"^(\S+) +finished", out, re.MULTILINE) == ["alone", "sweep/a", "sweep/b"]
    for path, message in (("nowhere", "not a folder"), ("runs/notes.txt", "not a folder"), ("empty", "no run in")):
        Path("empty").mkdir(exist_ok=True)
        assert message in call(report.main, path).err


@pytest.mark.parametrize(
    ("name", "content"),
    [("status.json", "{"), ("config.yaml", "a: ["), ("config.yaml", "- a"), ("metrics.jsonl", "step,loss\n1,2\n")],
)
def test_a_damaged_run_is_named_and_hides_no_other(call, name, content):
    make_run("runs/good")
    (make_run("runs/bad") / name).write_text(content)
    result = call(report.main, "runs")
    assert result.code == 0
    assert re.search(rf"good +finished.*\nbad +unreadable.*\n\nbad unreadable: runs/bad/{name}", result.out)


def test_a_long_run_makes_a_small_page_that_shows_a_spike_of_one_step(call):
    losses = [2 + step % 7 / 100 for step in range(1, 100_001)]
    losses[43_210], losses[77_776] = 5.0, None
    make_run("run", losses=losses)
    call(report.main, "run")
    page = Page()
    assert Path("report.html").stat().st_size < 40_000
    assert "highest 5 at step 43,211" in page.text
    assert "not finite at step 77,777" in page.text
    assert sorted(page.heights("range")[0])[-2:] == [pytest.approx(0.05, abs=0.02), pytest.approx(0.96, abs=0.02)]


def test_a_diverged_run_is_marked_and_does_not_flatten_the_others(call):
    make_run("runs/good", losses=[9, 5, 3, 2, 2])
    make_run("runs/wild", "stopped", losses=[9, 1e9, 1e20, 1e30])
    call(report.main, "runs")
    good = Page().heights("mean")[1]
    assert good[0] - good[-1] > 0.4
    assert "wild: 1e+09 at step 2" in Page().text


def test_expert_load_is_the_worst_layer_and_steps_passed_over_are_no_gaps():
    rows = [{"step": n, "loss": 1.0, "moe_imbalance/1": n, "moe_imbalance/10": 3 - n} for n in (1, 2)]
    curves = curves_of([*rows, {"step": 3, "loss": None, "skipped": "skip_steps"}])
    assert curves[f"moe_imbalance {WORST_LAYER}"].means == [(1, 2), (2, 2)]
    assert curves[f"moe_imbalance {LATE_BY_LAYER}"].means == [(1, 2), (10, 1)]
    assert curves["loss"].gaps == []


def test_users_text_stays_text_and_the_page_asks_for_nothing(call):
    text = "\"'><img src=x onerror=alert(1)>[red]\x1b[2J"
    folder = make_run(f"runs/{text}", text, reason=text, **{text: text})
    RunFolder(folder).add_metrics({"step": 3, f"val_loss/{text}": 1.0})
    make_run("runs/caf\udce9", **{text: "</style>"})
    for others in ({}, dict.fromkeys("abcde", text)):  # in columns, and in a list
        make_run(f"runs/{len(others)}", **others)
        make_run(f"runs/{len(others)}b", **dict.fromkeys(others, 1))
        out, page, shown = call(report.main, "runs").out, Page(), text.replace("\x1b", "\\x1b")
        assert out.count(shown) >= 7 and page.text.count(shown) >= 7
        assert "\x1b" not in out + page.text
        assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
        assert not {"src", "href", "onerror"} & {key for _, attributes in page.tags for key in attributes}


def test_only_a_report_is_overwritten(call):
    make_run("run", "stopped", ())
    assert [call(report.main, "run", "--out", "page.html").code for _ in range(2)] == [0, 0]
    Path("report.html").write_text("<!doctype html>mine")
    for out in ("report.html", "run/config.yaml", "run"):
        assert "is not a report" in call(report.main, "run", "--out", out).err
    assert Path("report.html").read_text() == "<!doctype html>mine"
    assert "no folder" in call(report.main, "run", "--out", "nowhere/page.html").err


@pytest.mark.parametrize("length", ["train.tokens=1000", "stages=[{tokens:500},{tokens:500}]"])
def test_runs_of_one_budget_in_tokens_are_ranked_together_whatever_their_batch(planned, length):
    runs = []
    for size, loss, given in [(4, 2.0, length), (12, 3.0, length), (20, 4.0, length), (8, 1.0, "train.tokens=1100")]:
        start = planned(f"batch{size}", given, f"train.global_batch_size={size}", settings=ANY_LENGTH)
        with (folder := RunFolder(start.folder)).claimed(start):
            folder.add_metrics({"step": 1, "val_loss": loss})
        runs.append(read_run(start.folder)[0])
    assert len({run.plan.tokens for run in runs[:3]}) == 3
    groups = [[run.folder.name for run in group.runs] for group in rank_runs(runs)]
    assert groups == [["batch8"], ["batch4", "batch12", "batch20"]]


def test_runs_are_ranked_with_the_same_weights_and_other_lengths_are_set_apart(train, call):
    Path("easy.jsonl").write_text(json_lines(["the shard " * 30] * 30))
    Path("hard.jsonl").write_text(json_lines(make_documents(30)))
    common = "data.path=[easy.jsonl,hard.jsonl]", "model.num_layers=1"
    train("runs/even", *common, "data.weights=[1,1]", "train.steps=12")
    train("runs/easy", *common, "data.weights=[99,1]", "train.steps=12")
    train("runs/short", *common, "train.steps=2")
    last = {name: rows(f"runs/{name}")[-1] for name in ("even", "easy")}
    means = {name: (row["val_loss/easy.jsonl"] + row["val_loss/hard.jsonl"]) / 2 for name, row in last.items()}
    assert last["easy"]["val_loss"] < last["even"]["val_loss"]
    assert means["even"] < means["easy"]
    out = call(report.main, "runs").out
    order = (
        rf"Runs of 1.54k tokens.*\neven .*{means['even']:.4f}.*\neasy .*{means['easy']:.4f}.*\n\nRuns of 256 .*\nshort "
    )
    assert re.search(order, out)
    assert "Runs of 256 tokens in sequences of 16" in Page().text


def test_the_page_leads_with_loss_and_tasks_against_tokens_and_draws_the_stages(call, train):
    write_tasks()
    stages = "stages=[{steps:2},{name:anneal,steps:2,train:{seq_length:48}}]"
    train("run", stages, "eval.tasks=quiz.jsonl", "eval.every=1", settings=ANY_LENGTH)
    out, last = call(report.main, "run").out, rows("run")[-1]
    html, page = Path("report.html").read_text(), Page()
    assert re.findall("<h2>(.*?)</h2>", html)[:3] == ["Loss", "Tasks", "Optimizer"]
    score = f"{last['acc/quiz']:.3f} ± {last['acc_stderr/quiz']:.3f}"
    assert re.search(rf"^run +4 +{score}", out, re.MULTILINE)
    assert html.index(score) < html.index("<h2>")
    assert "run: stage 2 (anneal) begins after step 2" in page.text
    assert f"± {last['acc_stderr/quiz']:.2g}, one standard error" in page.text

    def places(kind):
        path = re.search(rf'r0 {kind}">.*? d="(.*?)"', html)[1]
        return [float(x) for x in re.findall(r"[\d.]+", path)[::2]]

    first, second, third, _ = places("mean")
    assert (third - second) / (second - first) == pytest.approx(3, rel=0.01)  # The later steps have 3 times the tokens.
    assert places("stage") == [second, second]


def test_runs_without_validation_are_not_said_to_have_a_validation_text(call, train):
    train("runs/plain", "train.steps=1")
    train("runs/blind", "train.steps=1", "data.val_fraction=0")
    titles = [line for line in call(report.main, "runs").out.splitlines() if line.startswith("Runs of")]
    assert [title.partition("sequences of 16")[2] for title in titles] == [", without validation:", ":"]


def test_a_fine_tune_with_a_tiny_loss_does_not_hide_its_base(call):
    make_run("runs/base", losses=[8, 6, 5, 4], stages=[{"steps": 3, "name": "a"}, {"steps": 1}])
    make_run("runs/chat", losses=[3, 0.1, 0.01, 0.01], stages=[{"steps": 3, "name": "a"}, {"steps": 2}])
    assert call(report.main, "runs").out.splitlines()[0].split()[-1] == "stages.1.steps"
    base = Page().heights("mean")[0]  # The best run is drawn last.
    assert base[0] - base[-1] == pytest.approx(0.5, abs=0.05)
