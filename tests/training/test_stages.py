"""A run without `stages` is one of a single stage. And what a run validates on from stage to stage."""

import json
import shutil
from pathlib import Path

import pytest

from shardwright.data import leaks
from shardwright.tools import evaluate, prepare
from shardwright.training.loop import Loop
from tests.data.support import json_lines
from tests.data.web import web_server
from tests.support import ANY_LENGTH, column, make_documents, rows, status

TWO_SOURCES = "data.path=a", "stages=[{steps:2},{steps:3,data:{path:b}}]"


@pytest.fixture
def run(train, tokenizer):
    return lambda *overrides: train("run", f"data.tokenizer={tokenizer}", *overrides, settings=ANY_LENGTH)


@pytest.fixture
def plan(planned, tokenizer):
    return lambda *overrides: planned("run", f"data.tokenizer={tokenizer}", *overrides, settings=ANY_LENGTH)


@pytest.fixture
def corpora(call, tokenizer):
    for seed, name in enumerate("ab", 1):
        Path(f"{name}.jsonl").write_text(json_lines(make_documents(60, seed)))
        assert call(prepare.main, f"{name}.jsonl", "--out", name, "--tokenizer", tokenizer).code == 0


def test_a_run_cannot_gain_or_lose_its_stages_unasked(run, plan, corpora):
    run(*TWO_SOURCES, "train.stop_at=1")
    assert "in stage 1, steps was 2 and is now 5" in plan("data.path=a", "train.steps=5")
    shutil.rmtree("run")
    run("data.path=a", "train.steps=5", "train.stop_at=1")
    assert "in stage 1, steps was 5 and is now 2" in plan(*TWO_SOURCES)
    assert plan("data.path=a", "stages=[{steps:5},{steps:3,data:{path:b}}]").changes == []


def test_a_stage_that_is_lengthened_has_the_rates_of_a_run_that_is(run, plan):
    run("stages=[{steps:12},{steps:3}]", "train.stop_at=11")
    staged = plan("stages=[{steps:60},{steps:3}]", "run.allow_changes=true").schedule
    reached = column("run", "lr")[-1]
    shutil.rmtree("run")
    run("train.steps=12", "train.stop_at=11")
    plain = plan("train.steps=60", "run.allow_changes=true").schedule
    assert [staged.rate(step) for step in range(12, 61)] == [plain.rate(step) for step in range(12, 61)]
    assert reached < staged.rate(12) < 1.5 * reached


def test_a_checkpoint_that_lacks_the_rate_that_its_stage_began_with_keeps_its_schedule(run):
    """Checkpoints of earlier releases lack that rate."""
    stages = "stages=[{steps:4,schedule_steps:6},{steps:4,optim:{schedule:linear,min_lr_ratio:0}}]"
    settings = stages, "optim=linear", "optim.min_lr_ratio=0"
    run(*settings, "train.stop_at=5")
    file = Path("run/checkpoints/step_00000005/checkpoint.json")
    stored = json.loads(file.read_text())
    del stored["counters"]["lr_start"]
    file.write_text(json.dumps(stored))
    run(*settings)
    assert column("run", "lr")[3:] == pytest.approx([0.005, 0.00375, 0.0025, 0.00125, 0])


def test_a_dropped_source_is_still_validated_and_val_loss_stays_that_of_the_first_stage(run, corpora, call):
    frozen = *TWO_SOURCES, "optim.lr=0", "eval.every=1"
    run(*frozen, "train.stop_at=3")
    Path("a").rename("moved")
    out = run(*frozen, "data.path=moved", "parallel.data=2").out
    assert "val_loss is that of the first stage's sources" in out
    first, *_, last = rows("run")
    assert column("run", "val_loss") == pytest.approx([first["val_loss"]] * 5, abs=1e-6)
    assert last["val_loss/a"] == pytest.approx(last["val_loss"], abs=1e-9)
    assert last["val_loss/b"] != last["val_loss"]
    scores = json.loads(call(evaluate.main, "run", "--json").out.splitlines()[-1])
    low, high = sorted([last["val_loss/a"], last["val_loss/b"]])
    assert low < scores["loss"] < high


def test_a_run_resumes_at_a_stages_end_without_that_stages_corpus(run, plan, corpora):
    run(*TWO_SOURCES, "train.stop_at=2")
    Path("a").rename("away")
    assert "a is gone or out of reach, so validation leaves it out" in run(*TWO_SOURCES, "train.stop_at=4").out
    assert status("run") == ("stopped", 4)
    assert rows("run")[-1]["val_loss"] == pytest.approx(rows("run")[-1]["val_loss/b"])
    Path("away").rename("a")
    assert [(source.name, source.weight) for source in plan(*TWO_SOURCES).dataset.readable_validation] == [
        ("a", 1),
        ("b", 0),
    ]


def removing_the_first_corpus_after_step_3(world):
    advance = Loop.advance

    def advance_and_remove(self, *arguments):
        row = advance(self, *arguments)
        if self.counters.step == 3 and world.is_leader:
            shutil.rmtree(self.config.stages[0]["data"]["path"])
        return row

    Loop.advance = advance_and_remove


def test_a_finished_stages_corpus_may_be_removed_while_the_run_goes_on(run, corpora, tamper):
    tamper(removing_the_first_corpus_after_step_3)
    run("data.path=a", "stages=[{steps:2},{steps:2,data:{path:b}},{steps:2}]", "eval.every=1", "parallel.data=2")
    assert status("run") == ("finished", 6)
    assert ["val_loss/a" in row for row in rows("run")[2:]] == [True, False, False, False]


def test_a_run_resumes_after_a_finished_stages_server_is_retired(run, plan, corpora, monkeypatch):
    monkeypatch.setattr("shardwright.data.storage.LOOKUP_SECONDS", 0)
    with web_server() as server:
        settings = f"data.path={server.url}/a", "stages=[{steps:1},{steps:2,data:{path:b}}]"
        run(*settings, "train.stop_at=2")
    assert plan(*settings).changes == ["a is gone or out of reach, so validation leaves it out"]


def test_raw_text_of_a_finished_stage_is_prepared_again_for_validation(run, plan, corpora):
    raw = "data.path=a.jsonl", "stages=[{steps:1},{steps:2,data:{path:b}}]", "data.cache_dir=cache"
    run(*raw, "train.stop_at=2")
    shutil.rmtree("cache")
    start = plan(*raw)
    assert (len(start.dataset.readable_validation), start.changes) == (2, [])


@pytest.fixture
def web(call):
    """A folder of three files."""
    Path("web").mkdir()
    for seed, name in enumerate("abc", 1):
        Path(f"web/{name}.jsonl").write_text(json_lines(make_documents(100, seed)))


@pytest.mark.parametrize(
    "settings",
    [
        ["data.path=web", "stages=[{steps:2},{steps:2,data:{path:web/b.jsonl}}]"],
        ["data.path=web/b.jsonl", "stages=[{steps:2},{steps:2,data:{path:web}}]"],
        ["data.path=[web,web/b.jsonl]"],
        ["data.path=web", "data.val_path=copied.jsonl"],
        ["data.path=web/a.jsonl", "data.val_path=copied.jsonl", "stages=[{steps:2},{steps:2,data:{path:web}}]"],
    ],
    ids=" ".join,
)
def test_validation_on_a_part_of_a_training_source_is_refused(plan, web, settings):
    Path("copied.jsonl").write_text(json_lines([*make_documents(20, 9), *make_documents(100, 2)[40:45]]))
    assert "is text that this run will have for training" in plan(*settings).replace("has had", "will have")


def test_a_fork_may_not_validate_on_a_part_of_what_it_has_trained_on(run, planned, web):
    run("data.path=web", "train.steps=1")
    assert "has had for training, in web" in planned("fork", "resume_from=run", "data.path=web/b.jsonl")


def test_the_share_of_a_leak_is_that_of_the_copied_tokens(plan, web, monkeypatch):
    """This holds also where a document is longer than what is compared of it, and where validation cuts it."""
    monkeypatch.setattr(leaks, "_HEAD_TOKENS", 20)
    copied, fresh = make_documents(100, 2)[::7], make_documents(30, 9)
    Path("mixed.jsonl").write_text(json_lines([*fresh[:15], *copied, *fresh[15:]]))
    Path("copied.jsonl").write_text(json_lines(copied))
    Path("book.txt").write_text(" ".join(fresh))
    Path("books").mkdir()
    for name, content in {"1.txt": "Before.", "2.txt": " ".join(fresh), "3.txt": "After."}.items():
        Path("books", name).write_text(content)
    paths = "data.path=[mixed.jsonl,copied.jsonl,web,books]"
    mixed, only_copied, whole, books = plan(paths, "data.val_fraction=0").dataset.training
    assert list(leaks.find_leaks([mixed], [whole, mixed])) == [(mixed, whole, only_copied.tokens / mixed.tokens)]
    (cut,) = plan("data.path=book.txt").dataset.validation
    assert list(leaks.find_leaks([cut], [books, whole])) == [(cut, books, 1)]


def test_a_few_documents_in_common_are_no_leak(plan, web):
    Path("val.jsonl").write_text(json_lines([*make_documents(300, 9), make_documents(100, 2)[50]]))
    assert plan("data.path=web", "data.val_path=val.jsonl").has_work


def test_the_summary_names_the_attention_rope_and_mtp_and_each_stages_own_rate(run):
    longer = "model:{rotary_base:5e5,rotary_scaling_type:yarn,rotary_scaling_factor:4,rotary_original_max_positions:8}"
    stages = f"stages=[{{steps:3,schedule_steps:4}},{{steps:2,{longer}}}]"
    first, second = run(stages, "optim=linear", "model.mtp_num_layers=1").out.split("Run     ")[-2:]
    assert "gqa attention with 2 key-value heads; RoPE with base 10,000 and no scaling" in first
    assert "RoPE with base 500,000 and yarn scaling × 4 from 8 positions" in second
    assert "MTP with 1 layer(s)" in first
    assert "Rate    warms up to 0.01 at step 2, decays linearly from 0.01 at step 2 to 0.0055 at 3\n" in first
    assert "Rate    decays linearly from 0.0055 at step 3 to 0.001 at 4, stays at 0.001 until step 5\n" in second


@pytest.mark.parametrize("length", ["train.tokens=1e30", "train.steps=1e30", "stages=[{tokens:1e30}]"])
def test_a_length_that_cannot_be_counted_is_refused(plan, length):
    assert "=1e+30 is more than the 1e+18 tokens that a run can count" in plan(length)


def test_a_retrieval_model_validates_on_a_dropped_source_and_resumes(run, corpora):
    retro = "model.arch=retro", "model.chunk_size=4", "model.enc_num_layers=1", "retrieval.embedder=lexical"
    run(*TWO_SOURCES, *retro, "train.stop_at=3")
    run(*TWO_SOURCES, *retro)
    assert rows("run")[-1]["val_loss"] == rows("run")[-1]["val_loss/a"] != rows("run")[-1]["val_loss/b"]


def test_a_run_says_which_sources_were_too_large_to_search(run, corpora, monkeypatch):
    monkeypatch.setattr(leaks, "MOST_SEARCHED_TOKENS", 10)
    assert "such as a, b, have not been searched" in run("data.path=[a,b]", "train.stop_at=1").out
