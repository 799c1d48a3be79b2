"""What each version of each format stored still opens. The files in v*/ must never change.

vN/ has a corpus of made-up text, its retrieval database, a run of `SETTINGS` that two tensor ranks stopped at step 2,
and that run's release. vN-blend/ has a run of `BLEND` at step 3, and its sources, which the versions read differently:
a folder with a README, a CSV file and end tokens on lines of their own; a `.bin/.idx` pair without end tokens; and a
corpus. Its tokenizer has a start token. In v2-blend/, step 1 was of another length, blend and schedule.
v2-muon/ has a run of `MUON` on the corpus of v2/, which two fully sharded ranks stopped at step 2.
v2-staged/ and v3-staged/ each have a run of `STAGED` on that corpus, which two pipeline ranks stopped at step 5.
v3-lora/ has a run of `LORA` on that corpus at step 2, whose base is the run of v3-staged/ at step 3.
expected.json has what the code that wrote them made of them.
"""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from shardwright.data.retrieval.database import Database
from shardwright.data.retrieval.search import Searcher
from shardwright.inference import evaluation
from shardwright.launch import command
from shardwright.stored.migrations.configs import stored_config
from shardwright.tools import batch, evaluate, prepare, report
from tests.data.support import texts_of
from tests.support import column, status

SETTINGS = [
    *("data.path=corpus", "retrieval.path=database", "run.dir=run", "seed=7", "optim.lr=0.01", "optim.eps=0.001"),
    *("model.arch=retro", "model.chunk_size=4", "model.enc_num_layers=1", "model.num_layers=2", "model.vocab_size=270"),
    *("model.hidden_size=8", "model.ffn_hidden_size=8", "model.num_attention_heads=2", "model.num_query_groups=2"),
    *("model.init_method_std=0.3", "moe=deepseek", "model.num_moe_experts=4", "model.moe_top_k=2"),
    *("model.moe_frequency=2", "train.steps=5", "train.seq_length=16", "train.global_batch_size=4"),
]
BLEND = [
    *("data.path=[folder,pair,corpus]", "data.weights=[2,1,1]", "data.tokenizer=tokenizer", "run.dir=run", "seed=3"),
    *("model.num_layers=1", "model.hidden_size=8", "model.ffn_hidden_size=8", "model.num_attention_heads=2"),
    *("model.num_query_groups=2", "model.init_method_std=0.3", "model.reset_attention_mask=true", "optim=wsd"),
    *("optim.lr=0.01", "optim.eps=0.001", "optim.warmup_steps=2", "optim.decay_fraction=0.5", "train.steps=8"),
    *("train.seq_length=16", "train.global_batch_size=4"),
]
MUON = [
    *("data.path=corpus", "run.dir=run", "optim.name=muon", "optim.lr=0.01", "optim.eps=0.001", "model.num_layers=1"),
    *("model.hidden_size=8", "model.ffn_hidden_size=8", "model.num_attention_heads=2", "model.num_query_groups=2"),
    *("optim.groups=[{pattern:*.proj.*,freeze:true},{pattern:*.mlp.*,lr_scale:2}]", "model.init_method_std=0.3"),
    *("train.steps=5", "train.seq_length=16", "train.global_batch_size=4"),
]
STAGED = [
    *("data.path=corpus", "run.dir=run", "optim.lr=0.01", "optim.eps=0.001", "optim.warmup_steps=2", "optim=linear"),
    *("model.num_layers=2", "model.hidden_size=8", "model.ffn_hidden_size=8", "model.num_attention_heads=2"),
    *("model.num_query_groups=2", "model.init_method_std=0.3", "train.seq_length=16", "train.global_batch_size=4"),
    "stages=[{steps:3,schedule_steps:6},{steps:4,train:{global_batch_size:2},optim:{lr:0.02,warmup_steps:3}},"
    "{steps:2,train:{seq_length:32},optim:{schedule:linear,min_lr_ratio:0}}]",
]
LORA = [
    *("recipe=lora", "+recipe_options.rank=2", "+recipe_options.alpha=3", "data.path=corpus", "run.dir=run"),
    *("optim.lr=0.05", "optim.eps=0.001", "train.steps=4", "train.seq_length=16", "train.global_batch_size=4"),
]


def copied(name):
    shutil.copytree(Path(__file__).with_name(name), ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_bytes())


@pytest.fixture(params=["v1", "v2"])
def expected(request, call):
    return copied(request.param)


def use(call, tool, *arguments):
    result = call(tool.main, *arguments)
    assert result.code == 0, result.err
    return result.out


def first_batch(call):
    samples = [json.loads(line) for line in use(call, batch, "run", "--step=1", "--json").splitlines()]
    assert [sample.pop("counted") for sample in samples] == [[False] + [True] * 16] * 4
    return samples


def test_the_corpus_and_its_database_hold_what_they_did(call, expected):
    use(call, prepare, "--check", "corpus")
    assert texts_of(Path("corpus")) == expected["documents"]


@pytest.mark.parametrize("layout", [[], ["parallel.pipeline=2", "parallel.expert=2"]])
def test_the_run_resumes_as_it_did(call, expected, layout):
    assert "stopped" in use(call, report, "run")
    use(call, command, *SETTINGS, *layout)
    assert status("run") == ("finished", 5)
    assert "Resuming from run/checkpoints/step_00000002" in Path("run/train.log").read_text()
    for key in ("loss", "grad_norm"):
        assert column("run", key) == pytest.approx(expected[key], rel=1e-5)
    assert column("run", "val_loss")[-1] == pytest.approx(expected["val_loss"][-1], rel=1e-5)
    assert first_batch(call) == expected["batch"]


@pytest.mark.parametrize("name", ["v1-blend", "v2-blend"])
def test_a_blend_goes_on_with_its_own_batches_and_schedule(call, name):
    expected = copied(name)
    use(call, command, *BLEND, "train.stop_at=5", "parallel.data=2")
    use(call, command, *BLEND)  # from a checkpoint of today's version
    assert column("run", "lr") == expected["lr"]
    assert column("run") == pytest.approx(expected["loss"], rel=1e-5)
    assert column("run", "val_loss")[-1] == pytest.approx(expected["val_loss"][-1], rel=1e-5)
    lines = "".join(use(call, batch, "run", f"--step={step}", "--json") for step in range(1, 9)).splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == expected["tokens"]
    assert json.loads(use(call, evaluate, "run", "--json"))["loss"] == pytest.approx(expected["evaluated"], rel=1e-5)


def test_a_muon_run_resumes_as_it_did(call):
    shutil.copytree(Path(__file__).with_name("v2") / "corpus", "corpus")
    expected = copied("v2-muon")
    use(call, command, *MUON)
    assert "Resuming from run/checkpoints/step_00000002" in Path("run/train.log").read_text()
    assert column("run") == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["v2-staged", "v3-staged"])
def test_a_run_with_stages_goes_on_with_its_own_batches_and_schedule(call, name):
    shutil.copytree(Path(__file__).with_name("v2") / "corpus", "corpus")
    expected = copied(name)
    use(call, command, *STAGED)
    assert "Resuming from run/checkpoints/step_00000005" in Path("run/train.log").read_text()
    assert column("run", "lr") == pytest.approx(expected["lr"], rel=1e-12)
    assert column("run") == pytest.approx(expected["loss"], rel=1e-5)


def test_a_lora_run_knows_its_base_merges_and_resumes_as_it_did(call):
    shutil.copytree(Path(__file__).with_name("v2") / "corpus", "corpus")
    expected = copied("v3-lora")
    Path("run/base").symlink_to(Path(__file__).with_name("v3-staged") / "run/checkpoints/step_00000003")
    scores = json.loads(use(call, evaluate, "run", "--data", "corpus", "--json"))
    assert scores["loss"] == pytest.approx(expected["evaluation"], rel=1e-5)
    use(call, command, *LORA, "init_from=/srv/example/base")
    assert column("run") == pytest.approx(expected["loss"], rel=1e-5)


def test_a_run_that_had_the_avx512_kernels_opens_and_resumes(call):
    expected = copied("v1")
    for name in ("config.yaml", "data.json", "checkpoints/step_00000002/checkpoint.json"):
        text, count = re.subn(r'(kernels"?: "?)torch', r"\1avx512", Path("run", name).read_text())
        assert count == 1
        Path("run", name).write_text(text)
    queued = yaml.safe_load(Path("run/config.yaml").read_text())  # as a Slurm job reads it
    assert stored_config(queued).train.kernels == "torch"
    use(call, report, "run")
    use(call, evaluate, "run", "--data", "corpus", "--database", "database")
    assert "train.kernels must be torch or apex" in call(command.main, *SETTINGS, "train.kernels=avx512").err
    use(call, command, *SETTINGS)
    assert column("run") == pytest.approx(expected["loss"], rel=1e-5)
    assert first_batch(call) == expected["batch"]


@pytest.mark.parametrize("model", ["run", "release"])
def test_the_weights_and_the_index_score_as_they_did(call, expected, model, monkeypatch):
    """Many records are equally near, and FAISS orders those by rounding that depends on the CPU's vector width.

    So each search must find records as near as the stored ones, and the model then reads the stored ones.
    """
    database, search = Database("database"), Searcher.search
    (source,) = database.layout.validation
    stored = database.stored_neighbors(database.source_number(source, True), 0, source.tokens // 4)
    searched = []

    def search_and_compare(self, keys, k, excluded=None):
        found = search(self, keys, k, excluded)
        if k != 2:  # for the table of overlaps
            return found
        wanted = stored[len(searched) : len(searched) + len(keys)]
        searched.extend(keys)
        vectors, queries = self._index.reconstruct_n(), self._embedder(keys)[:, None]
        ours, theirs = (np.square(vectors[numbers] - queries).sum(2) for numbers in (found, wanted))
        assert ours == pytest.approx(theirs, abs=1e-5)
        return wanted

    monkeypatch.setattr(Searcher, "search", search_and_compare)
    monkeypatch.setattr(evaluation, "choose_sources", lambda *_: [replace(source, location="corpus")])
    scores = json.loads(use(call, evaluate, model, "--database", "database", "--json"))
    assert len(searched) == len(stored) > 0
    assert scores["loss"] == pytest.approx(column("run", "val_loss")[-1], rel=1e-5)
