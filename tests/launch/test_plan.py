"""The planner against real ranks, and its layouts against train.py's checks."""

import random
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import yaml

from shardwright.conf.identity import changes
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, OptimConfig, ParallelConfig, ParameterGroup
from shardwright.devices import DEVICES
from shardwright.launch.command import run_with_config
from shardwright.launch.local import run_ranks
from shardwright.launch.run import fit_to_machine
from shardwright.models.block import Block
from shardwright.plan.cluster import Cluster
from shardwright.plan.command import overrides
from shardwright.plan.memory import PipelineRank, memory_of
from shardwright.plan.search import estimate
from shardwright.plan.stages import Sizes
from shardwright.plan.state import StateCounter, model_size
from shardwright.plan.trace import Traces
from shardwright.tools import plan
from shardwright.tools import train as train_tool
from tests import options as every
from tests.launch.real_memory import measure_all
from tests.options import DEEPSEEK, EXPLICIT, FULL, MIXTRAL, RETRO, RETRO_CHOICES, covering, name
from tests.support import LLAMA, small_config, stored_tensors

SEQ = 32
SHAPE = {"hidden_size": 64, "ffn_hidden_size": 224, "num_attention_heads": 8, "num_query_groups": 4, "vocab_size": 301}
GPT2 = {"openai_gelu": True, "num_query_groups": None, "ffn_hidden_size": 256}
MODELS = {
    "llama": LLAMA,
    "gpt2": GPT2,
    "gpt2 bf16": GPT2 | {"hidden_dropout": 0.1},
    "explicit": GPT2 | EXPLICIT,
    "selective": GPT2 | EXPLICIT | {"activations_checkpoint_granularity": "selective"},
    "full": LLAMA | FULL,
    "block": LLAMA | FULL | {"activations_checkpoint_method": "block", "num_layers": 8},
    "mixtral": LLAMA | MIXTRAL,
    "deepseek": LLAMA | DEEPSEEK | {"moe_ffn_hidden_size": 64, "moe_frequency": 2},
    "retro": LLAMA | RETRO,
}
# Without the options of the factory that a run refuses.
CHOICES = every.FUNCTION | every.COMPUTATION | every.EMBEDDING | {"layers": [{}], "mask": RETRO_CHOICES["mask"]}
H100S = Cluster(4, 8, "h100", DEVICES["h100"], 80, 0.1, 0.65)
LAYOUTS = {
    "one": ({}, list(MODELS)),
    "tensor": ({"tensor": 2}, list(MODELS)),
    "sequence": ({"tensor": 2, "sequence": True}, list(MODELS)),
    "pipeline": ({"pipeline": 3}, ["llama", "gpt2", "full", "deepseek", "retro"]),
    "interleaved": ({"pipeline": 2, "virtual_pipeline": 2, "data": 2}, ["llama", "gpt2", "full", "block", "retro"]),
    "context": ({"context": 2}, ["llama", "gpt2", "explicit", "mixtral"]),
    "expert": ({"expert": 2, "data": 2, "tensor": 2, "sequence": True}, ["mixtral", "deepseek"]),
}


def configured(options, layout, precision="fp32"):
    parallel = ParallelConfig(**{"data": 1} | layout)
    count = 1 if parallel.pipeline == 1 else 2 * parallel.pipeline
    train = {
        "seq_length": SEQ,
        "precision": precision,
        "compile": False,
        "global_batch_size": 2 * count * parallel.data,
    }
    positions = {} if "position_embedding_type" in options else {"max_position_embeddings": SEQ}
    return small_config(SHAPE | positions | options | {"precision": None}, layout, train)


def errors(configs, is_run=True):
    """Requires that every rank's state is exact. Returns each config's largest error in a rank's activations."""
    results, largest_errors = run_ranks(configs[0].parallel, measure_all, configs, is_run), []
    for config, ranks in zip(configs, zip(*results, strict=True), strict=True):
        sizes, shares, traces = Sizes(config), [], Traces(None)
        for number, replicas, state, saved, parameters in ranks:
            rank = PipelineRank(number, 1, sizes.stages(number), StateCounter(sizes, traces, *replicas).of_rank(number))
            memory = memory_of(sizes, rank, traces.uses(config))
            assert (memory.weights, memory.gradients, memory.optimizer) == state, config.model
            assert model_size(config).parameters == parameters
            shares += [memory.activations / saved - 1] if is_run else []
        largest_errors.append(max(shares, key=abs, default=None))
    return largest_errors


def assert_within_15_percent(configs):
    by_model = dict(zip(configs, errors(list(configs.values())), strict=True))
    print(*(f"{key} {share:+.1%}" for key, share in by_model.items()), sep=", ")
    assert {key: share for key, share in by_model.items() if abs(share) > 0.15} == {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_is_exact_and_activations_are_within_15_percent_on_every_rank(layout):
    sizes, names = LAYOUTS[layout]
    assert_within_15_percent(
        {key: configured(MODELS[key], sizes, "bf16" if "bf16" in key else "fp32") for key in names}
    )


def test_so_they_are_with_each_option_of_the_model():
    picks = {name(pick): pick for picks in CHOICES.values() for pick in picks}
    assert_within_15_percent({key: configured(pick | {"num_layers": 3}, {}) for key, pick in picks.items()})


@pytest.mark.parametrize(
    ("layout", "precision"), [({"tensor": 2, "pipeline": 2}, "bf16"), ({"data": 3}, "fp32")], ids=name
)
def test_state_is_exact_for_models_with_every_option_between_them(layout, precision):
    models = covering(CHOICES, random.Random(0)) + covering(RETRO_CHOICES, random.Random(1))[:4]
    errors([configured(options, layout, precision) for options in models], is_run=False)


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ({"data": 2}, "bf16"),
        ({"data": 4, "shard": "full", "shard_size": 2}, "bf16"),
        ({"context": 2, "pipeline": 2, "shard": "full"}, "fp32"),
    ],
    ids=name,
)
def test_state_is_exact_with_muon_frozen_layers_and_full_sharding(layout, precision):
    optim = OptimConfig(name="muon", groups=[ParameterGroup(pattern="decoder.layers.[02].attention.*", freeze=True)])
    models = [MODELS["gpt2"], MODELS["deepseek"] | {"position_embedding_type": "relative"}]
    models += [MODELS["retro"]] * ("context" not in layout)
    errors([replace(configured(options, layout, precision), optim=optim) for options in models], is_run=False)


def test_full_sharding_is_offered_where_it_is_the_best_that_fits(call):
    """Without NVLink, tensor parallelism is dear, and whole weights and gradients do not fit."""
    out, (best,) = planned(call, 8, ["+exp=llama_8b", "parallel.pipeline=1"], "--device", "l40s", "--top", 1)
    assert (best.parallel.shard, best.parallel.tensor) == ("full", 1)
    assert "parallel.shard=full" in out
    assert planned(call, 8, ["+exp=gpt2_124m"], "--top", 1)[1][0].parallel.shard == "optimizer"


def test_state_is_exact_where_the_gradients_fill_several_buckets():
    options = LLAMA | {"vocab_size": 630_001, "make_vocab_size_divisible_by": 1, "freeze_embedding": True}
    errors([configured(options, {"data": 2})], is_run=False)


def test_the_checkpoint_size_is_that_of_the_stored_tensors(train):
    train("run", "moe=deepseek", "optim.name=muon", "model.freeze_embedding=true", "train.steps=2")
    config = parse(Config, yaml.safe_load(Path("run/config.yaml").read_text()))
    assert model_size(config).checkpoint_bytes == sum(tensor.nbytes for tensor in stored_tensors("run", 2).values())


@pytest.mark.parametrize("virtual", [1, 4])
def test_even_stages_have_the_bubble_of_the_megatron_paper(virtual):
    options = LLAMA | {"num_layers": 64, "hidden_size": 8192, "ffn_hidden_size": 32768}
    train = {"seq_length": 4096, "global_batch_size": 16, "precision": "fp32"}
    config = small_config(options, {"pipeline": 4, "virtual_pipeline": virtual}, train)
    assert estimate(config, H100S, Traces((9, 0))).timing.bubble == pytest.approx(3 / (8 * virtual + 3), rel=0.01)


def test_an_exchange_is_slow_once_it_leaves_the_node():
    cluster, size = replace(H100S, gpus=64), 2**30
    assert cluster.gather(size, 8, 1).size == cluster.gather(size, 8, 8).size == size * 7 / 8
    assert cluster.gather(size, 8, 8).seconds / cluster.gather(size, 8, 1).seconds == pytest.approx(450 / 50, rel=0.01)
    assert cluster.all_to_all(size, 16, 1).seconds > 4 * cluster.all_to_all(size, 8, 1).seconds


def composed(call, arguments):
    """Return the config that train.py makes of these arguments."""
    configs = []
    result = call(partial(run_with_config, lambda config, _: configs.append(config)), "data.path=/data", *arguments)
    assert result.code == 0, result.err
    return configs[0]


def planned(call, gpus, arguments, *flags):
    """Run the planner, and return its output and the config that train.py makes of each line to paste."""
    result = call(plan.main, *arguments, "--gpus", gpus, *flags)
    assert (result.code, result.err) == (0, "")
    lines = [line.replace("(nothing)", "").split()[1:] for line in result.out.partition("command:\n")[2].splitlines()]
    configs = [fit_to_machine(composed(call, [*arguments, *line]), 8, gpus) for line in lines]
    assert configs
    return result.out, configs


@pytest.mark.parametrize(("experiment", "gpus"), [("llama_70b", 512), ("mixtral_8x7b", 64)])
def test_train_accepts_the_layouts_as_the_same_run_and_they_are_those_of_the_table(call, experiment, gpus):
    out, configs = planned(call, gpus, [f"+exp={experiment}"], "--top", 3)
    before = fit_to_machine(composed(call, [f"+exp={experiment}"]), 8, gpus)
    plans = [estimate(config, replace(H100S, gpus=gpus), Traces((9, 0))) for config in configs]
    for number, (config, memory, *_) in enumerate(plans, 1):
        assert (changes(before, config), config.run, config.parallel.world_size) == ({}, before.run, gpus)
        assert memory.total < 72 * 2**30
        assert re.search(rf"^ +{number} .* {memory.total / 2**30:.1f} ", out, re.MULTILINE)
    assert [estimated.cost(H100S) for estimated in plans] == sorted({estimated.cost(H100S) for estimated in plans})
    assert len(plans) == 3
    assert "(nothing)" in out  # the experiment's own layout is among them
    assert plans[0].memory.total < 0.9 * H100S.room
    assert (plans[0].memory.margin > 0) == (plans[0].config.parallel.expert > 1)


def test_a_layout_with_room_to_spare_beats_a_full_one_that_is_a_little_quicker(call):
    kept = ["parallel.pipeline=1", "parallel.shard=optimizer", "model.activations_checkpoint_granularity=null"]
    out, configs = planned(call, 256, ["+exp=llama_8b", *kept], "--top", 6)
    plans = [estimate(config, replace(H100S, gpus=256), Traces((9, 0))) for config in configs]
    quickest = min(plans, key=lambda plan: plan.timing.seconds)
    assert plans[0].memory.total < 0.8 * H100S.room < quickest.memory.total
    assert plans[0].timing.seconds < 1.05 * quickest.timing.seconds
    assert "1  (nothing)" in out


def test_what_the_command_line_sets_is_kept(call):
    kept = ["parallel.pipeline=3", "train.micro_batch_size=2", "model.activations_checkpoint_granularity=selective"]
    for config in planned(call, 24, ["+exp=llama_1b", *kept], "--top", 2)[1]:
        values = (
            config.parallel.pipeline,
            config.train.micro_batch_size,
            config.model.activations_checkpoint_granularity,
        )
        assert values == (3, 2, "selective")
    for config in planned(call, 4, ["+exp=llama_1b", "parallel=tensor_sequence"])[1]:
        assert config.parallel == ParallelConfig(tensor=2, sequence=True, data=2)


def test_a_layout_fits_every_stage_and_the_run_takes_the_time_of_all(call):
    base = ["+exp=llama_1b", "train.seq_length=2048", "train.global_batch_size=64"]
    stages = "stages=[{steps:300},{name:long,steps:100,train:{seq_length:32768,global_batch_size:8}},{steps:50}]"
    long = ["train.seq_length=32768", "train.global_batch_size=8", "train.steps=150"]
    cluster = replace(H100S, gpus=8, memory=24)

    def alone(config, *arguments):
        layout = overrides(composed(call, base), config)
        return estimate(fit_to_machine(composed(call, [*base, *arguments, *layout]), 8, 8), cluster, Traces((9, 0)))

    (for_the_first,) = planned(call, 8, [*base, "train.micro_batch_size=1"], "--top", 1, "--memory", 24)[1]
    assert alone(for_the_first, *long).memory.total > cluster.room
    out, (config,) = planned(call, 8, [*base, stages], "--top", 1, "--memory", 24)
    first, later = alone(config, "train.steps=300"), alone(config, *long)
    assert first.memory.total < later.memory.total < cluster.room
    assert re.search(rf"^ *1 .* {later.memory.total / 2**30:.1f} ", out, re.MULTILINE)
    assert "300 steps of 64 × 2048 and 150 steps of 8 × 32768 tokens" in out
    assert "in the run's stage 2 (long)" in out
    whole = estimate(config, cluster, Traces((9, 0)))
    assert whole.seconds == pytest.approx(300 * first.timing.seconds + 150 * later.timing.seconds)


def test_a_ramp_shortens_the_run_by_its_missing_samples(call):
    def seconds(*arguments):
        config = composed(call, ["+exp=llama_1b", "train.steps=4", "train.global_batch_size=16", *arguments])
        return estimate(fit_to_machine(config, 4, 4), H100S, Traces((9, 0))).seconds

    assert seconds("train.ramp_batch_size=8", "train.ramp_steps=2") / seconds() == pytest.approx((8 + 8 + 16 + 16) / 64)


def test_a_stages_own_micro_batch_size_is_named_where_it_does_not_fit(call):
    stages = "stages=[{steps:30},{steps:10,train:{micro_batch_size:64}}]"
    arguments = ["+exp=llama_1b", stages, "model.activations_checkpoint_granularity=null", "--gpus", 1]
    result = call(plan.main, *arguments)
    assert result.code == 1
    assert "Kept        stages.1.train.micro_batch_size=64" in result.out
    assert call(plan.main, *arguments, re.search(r"fits with (stages\S+)", result.err)[1]).code == 0


def test_each_remedy_for_a_model_that_does_not_fit_works(call):
    arguments = ["+exp=llama_8b", "parallel.tensor=1", "parallel.pipeline=1", "parallel.shard=optimizer"]
    result = call(plan.main, *arguments, "--gpus", 4, "--memory", 70)
    assert result.code == 1
    assert re.search(r"^1 .* full .* does not fit$", result.out, re.MULTILINE)
    assert "leave out parallel.tensor=1 parallel.pipeline=1" in result.err
    gpus, memory = (int(re.search(rf"--{flag} (\d+)", result.err)[1]) for flag in ("gpus", "memory"))
    for kept, flags in ((1, (4, 70)), (4, (gpus, 70)), (4, (4, memory))):
        assert call(plan.main, *arguments[:kept], "--gpus", flags[0], "--memory", flags[1]).code == 0
    assert call(plan.main, *arguments, "--gpus", 4, "--memory", memory - 1).code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+exp=llama_8b --gpus 6 parallel.tensor=3", "parallel.tensor=3 must divide"),
        ("+exp=llama_8b --gpus 8 parallel.pipeline=3", "must be --gpus"),
        ("+exp=llama_8b --gpus 8 train.precision=fp8 --device a100", "has no fp8"),
        ("+exp=llama_8b --gpus 8 --memroy 80", "no option --memroy"),
        ("+exp=llama_8b --gpus 8 --reserve 10", "not a share"),
    ],
)
def test_a_mistake_gets_one_message(call, arguments, message):
    result = call(plan.main, *arguments.split())
    assert (bool(result.code), result.out) == (True, "")
    assert message in result.err


def test_without_data_it_knows_the_default_vocabulary_and_says_where_it_assumes_one(call, tokenizer):
    def printed(*arguments):
        return call(plan.main, *arguments, "--gpus", 1).out

    assert printed("+exp=tiny").startswith("Model       1.05M parameters")
    assert printed("+exp=tiny", f"data.tokenizer={tokenizer}") == printed("+exp=tiny", "model.vocab_size=300")
    assert "assumes a vocabulary of 131,072" in printed("+exp=tiny", "data=own")


def test_a_large_micro_batch_is_extrapolated_to_what_its_trace_gives():
    config = small_config(LLAMA | MIXTRAL, train={"seq_length": 2048, "micro_batch_size": 7, "global_batch_size": 7})
    traces = Traces((9, 0))
    for part, use in traces._traced(config, 7).items():
        assert traces.uses(config)[part] == pytest.approx(use, rel=0.01)


def test_a_change_to_a_block_changes_the_plan(monkeypatch):
    def saved():
        return Traces((9, 0)).uses(small_config(LLAMA))[0].saved

    before, forward = saved(), Block.compute
    monkeypatch.setattr(Block, "compute", lambda self, x, *inputs: forward(self, x @ x.mT @ x, *inputs))
    assert saved() - before == 16 * 2 * (2 + 32) * 4  # the two products, in fp32


def test_a_long_search_says_how_far_it_is_and_counts_the_memory_that_the_driver_reports(call, monkeypatch):
    monkeypatch.setattr("shardwright.progress.SECONDS_BETWEEN_LINES", 0)
    out = call(plan.main, "+exp=tiny", "parallel.context=1", "--gpus", 2, "--device", "l40s").out
    assert re.findall(r"Trying way (\d) of 4 to split 2 GPUs", out) == ["1", "2", "3", "4"]
    assert "may take 40.5 of 45 GiB" in out


def test_a_slurm_dry_run_says_when_a_layout_cannot_fit(call):
    def last_line(*arguments):
        result = call(train_tool.main, *arguments, "data.path=/data", "launcher=slurm", "launcher.dry_run=true")
        assert (result.code, result.err) == (0, "")
        return result.out.splitlines()[-1]

    assert re.fullmatch(r"# Memory  the fullest GPU needs about 3\d.\d GiB.", last_line("+exp=llama_1b"))
    line = last_line("model=llama_70b", "train.global_batch_size=8", "train.seq_length=128")
    assert "does not fit any GPU that the planner knows. `shardwright plan --gpus 8`" in line
    assert float(re.search(r"about (\S+) GiB", line)[1]) > 70.5e9 * (2 + 4 + 12 / 8) / 2**30
