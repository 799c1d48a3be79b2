"""Features that meet, and every experiment that ships."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest

from shardwright.conf.advice import spell
from shardwright.conf.parse import flatten
from shardwright.data.corpus import open_corpus
from shardwright.launch import command
from shardwright.launch.machine import fit_to_machine
from shardwright.tools import batch, convert, evaluate, generate, prepare
from shardwright.verify.shrink import shrink
from tests.data.support import documents_of, json_lines, write_indexed
from tests.support import ANY_DEPTH, ROOT, column, make_documents, status

RETRO = ["model.chunk_size=4", "model.enc_num_layers=1", "retrieval.embedder=lexical"]
MIXTRAL = ["moe=mixtral", "model.num_moe_experts=4"]
RANKS = {"tiny_moe": 2, "tiny_staged": 4, "llama_70b": 512, "mixtral_8x7b": 64, "qwen3_30b": 64}


def use(call, tool, *arguments):
    result = call(tool.main, *arguments)
    assert result.code == 0, result.err
    return result.out


def loss_of(call, *arguments):
    return json.loads(use(call, evaluate, *arguments, "--json"))["loss"]


# Those that prune need a trained model. tests/recipes/test_prune.py and tests/cuda/test_experiments.py have them.
FROM_SCRATCH = {path.stem for path in (ROOT / "conf/exp").glob("*.yaml")} - {"tiny_distill", "llama_4b_pruned"}


@pytest.mark.slow
@pytest.mark.parametrize("experiment", sorted(FROM_SCRATCH))
def test_every_experiment_passes_the_checks_and_trains_when_shrunk(call, text, tokenizer, experiment):
    arguments, found = [f"+exp={experiment}", f"data.path={text}", f"data.tokenizer={tokenizer}"], []
    call(lambda: command.run_with_config(lambda config, _: found.append(config)), *arguments)
    (config,) = found
    fit_to_machine(config, 8, RANKS.get(experiment, 8))
    before, after = flatten(asdict(config)), flatten(asdict(shrink(config)))
    arguments += [f"{key}={spell(value)}" for key, value in after.items() if value != before[key]]
    arguments += ["retrieval.embedder=lexical"] * (config.model.arch == "retro")
    use(call, command, *arguments, "train.steps=2", "run.dir=run")
    assert status("run") == ("finished", 2)
    assert all(0 < loss < 10 for loss in column("run"))


def test_retrieval_takes_a_blend_with_megatron_files(call, train, text, tokenizer):
    Path("other.jsonl").write_text(json_lines(make_documents(40, seed=1)))
    use(call, prepare, "other.jsonl", "--out", "other", "--tokenizer", tokenizer)
    write_indexed("pair", [[tokens] for tokens in documents_of(Path("other").absolute())])
    assert open_corpus(str(Path("pair").absolute())).documents == 40
    settings = ["model.arch=retro", *RETRO, "data.weights=[1,2]", f"data.tokenizer={tokenizer}"]
    train("shards", *settings, f"data.path=[{text},other]")
    train("run", *settings, f"data.path=[{text},pair]", "parallel.data=2", "train.stop_at=3")
    train("run", *settings, f"data.path=[{text},pair]")
    assert column("run") == pytest.approx(column("shards"), abs=1e-5)
    assert loss_of(call, "run") == pytest.approx(loss_of(call, "shards", "--precision", "float32"), abs=1e-5)
    assert ": pair, epoch" in use(call, batch, "run", "--step", 2)
    use(call, generate, "run", "--prompt", "the shard of the layer", "--show-neighbors")


def test_an_import_is_upcycled_forked_exported_and_trained_again(call, train, text):
    train = partial(train, settings=ANY_DEPTH)
    train("dense", "model.num_layers=2", "model.rotary_base=500")
    use(call, convert, "dense", "published", "--to", "hf")
    train("mixture", *MIXTRAL, "recipe=upcycle", "init_from=published", "parallel.expert=2", "checkpoint.every=3")
    train("fork", *MIXTRAL, "recipe=upcycle", "resume_from=mixture/checkpoints/step_00000003")
    assert column("fork") == pytest.approx(column("mixture")[3:], abs=1e-5)
    assert "Mixtral" in use(call, convert, "fork", "release", "--to", "hf")
    assert loss_of(call, "release", "--data", text) == pytest.approx(loss_of(call, "fork", "--data", text), abs=1e-6)
    train("again", "init_from=release", "parallel.expert=2", "train.steps=1")
    train("direct", "init_from=fork", "train.steps=1")
    assert column("again") == pytest.approx(column("direct"), abs=1e-5)


def test_a_run_suggests_an_export_only_if_that_would_work(call, train):
    for name, style in [("yes", "mixtral"), ("no", "switch")]:
        printed = train(name, f"moe={style}", "model.num_layers=1", "train.steps=1").out
        assert (
            ("--to hf" in printed)
            == (call(convert.main, name, f"{name}/hf", "--to", "hf").code == 0)
            == (name == "yes")
        )


def test_a_retrofit_of_a_mixture_forks_in_fp16_on_another_layout(train):
    train = partial(train, settings=ANY_DEPTH)
    train("base", *MIXTRAL, "model.num_layers=2", "train.steps=1")
    settings = [*RETRO, "train.precision=fp16", "train.steps=4"]
    train("retro", *settings, "recipe=retrofit", "init_from=base", "checkpoint.every=2")
    fork = [*settings, "resume_from=retro/checkpoints/step_00000002"]
    assert "only with recipe=retrofit" in train("fork", *fork, ok=False).err
    assert not Path("fork").exists()
    train("fork", *fork, "recipe=retrofit", "parallel.expert=2", "train.stop_at=3")
    train("fork", *fork, "recipe=retrofit", "parallel.pipeline=2")
    assert column("fork") == pytest.approx(column("retro")[2:], rel=1e-3)


@pytest.mark.parametrize("key", ["init_from", "resume_from"])
def test_a_sweep_starts_each_trial_from_a_checkpoint(call, train, trained, text, key):
    for name, layers in [("one", 1), ("two", 2)]:
        trained(name, f"model.num_layers={layers}", "train.stop_at=4")
    use(call, command, *ANY_DEPTH, "-m", f"data.path={text}", f"{key}=one,two", "run.dir=sweep")
    train("alone", f"{key}=two", settings=ANY_DEPTH)
    assert column(f"sweep/{key}_two") == column("alone") != column(f"sweep/{key}_one")
