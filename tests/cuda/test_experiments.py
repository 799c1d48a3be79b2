"""Every shipped experiment on the mock H100, at full size, and the planner's memory and time against it."""

import json

import pytest

from shardwright.convert.families.llama import LLAMA
from shardwright.convert.hf_config import write_config
from shardwright.devices import DEVICES
from shardwright.kernels import fla
from shardwright.launch.inherit import resolve_models
from shardwright.launch.machine import fit_to_machine
from shardwright.models.spec import model_spec
from shardwright.models.stages import stage_layers
from shardwright.plan.cluster import Cluster
from shardwright.plan.command import completed
from shardwright.plan.search import estimate
from shardwright.plan.state import model_size
from shardwright.plan.trace import Traces
from shardwright.verify.rehearsal.command import on_mock
from shardwright.verify.rehearsal.printing import step_seconds
from shardwright.verify.rehearsal.result import Rehearsed
from tests.launch.test_plan import composed
from tests.support import ROOT

pytestmark = pytest.mark.cuda
GPUS = {
    "tiny_moe": 4,
    "tiny_staged": 4,
    "tiny_deepseek": 4,
    "llama_8b": 128,
    "llama_70b": 512,
    "mixtral_8x7b": 64,
    "qwen3_30b": 64,
}
VOCABULARY = {
    "tiny": 2048,
    "tiny_moe": 2048,
    "tiny_staged": 2048,
    "tiny_deepseek": 2048,
    "tiny_retro": 2048,
    "tiny_hybrid": 2048,
    "retro_172m": 32000,
}


def rehearsed(call, mock, gpus, *arguments, given=()):
    """Return the config, its pipeline ranks' results, and the planner's memory over the fullest rank's."""
    cluster = Cluster(gpus, min(gpus, 8), "h100", DEVICES["h100"], 80, 0.1)
    config = fit_to_machine(completed(resolve_models(composed(call, arguments), given), cluster), min(gpus, 8), gpus)
    ranks = [on_mock(mock, config, cluster, rank) for rank in range(0, gpus, gpus // config.parallel.pipeline)]
    for result in ranks:
        assert isinstance(result, Rehearsed), result.cause
        assert (result.faults, result.recompiles) == ([], 0)
        assert result.peak < cluster.room
    plan = estimate(config, cluster, Traces((9, 0)))
    planned = plan.memory._replace(margin=0).total  # experts are even here
    peak = max(result.peak for result in ranks)
    seconds = step_seconds(config, [result.price.seconds for result in ranks])
    print(f"{' '.join(arguments)}: {peak / 2**30:.3f} GiB, and the planner {planned / peak - 1:+.1%}")
    print(f"{seconds * 1e3:,.0f} ms, and the planner {plan.timing.seconds / seconds - 1:+.1%}")
    if seconds > 0.1:  # a shorter step is mostly the gaps between launches, which the planner leaves out
        assert plan.timing.seconds == pytest.approx(seconds, rel=0.25)
    return config, ranks, planned / peak


EXPERIMENTS = {path.stem for path in (ROOT / "conf/exp").glob("*.yaml")}


# These have the kinds of block of another, or a test of their own below.
LEFT_OUT = {"scaling", "tiny_staged", "tiny_retro", "tiny_hybrid", "tiny_distill", "llama_4b_pruned", "hybrid_1b"}


LONG = {"llama_70b", "retro_172m", "tiny_moe"}


@pytest.mark.parametrize(
    "experiment",
    [pytest.param(name, marks=[pytest.mark.long] * (name in LONG)) for name in sorted(EXPERIMENTS - LEFT_OUT)],
)
def test_an_experiment_runs_and_the_planner_is_at_most_10_percent_above_it(call, h100, experiment):
    vocabulary = [f"model.vocab_size={VOCABULARY[experiment]}"] if experiment in VOCABULARY else []
    config, ranks, ratio = rehearsed(call, h100, GPUS.get(experiment, 8), f"+exp={experiment}", *vocabulary)
    assert 1 <= ratio <= 1.1

    # Only the dispatch to other expert ranks waits in each micro-batch, and once.
    model, layout, train = config.model, config.parallel, config.train
    micro_batches = train.global_batch_size // (train.micro_batch_size * layout.data)
    for number, rank in enumerate(ranks):
        layers = {layer for stage in stage_layers(config)[number :: layout.pipeline] for layer in stage}
        dispatches = micro_batches * len(layers & set(model_spec(model).moe_layers)) * (layout.expert > 1)
        assert 0 < rank.price.waits - dispatches <= 5
    if layout.sequence and layout.expert == 1:
        assert [result.graphs for result in ranks] == [1] * (layout.pipeline - 1) + [2]  # a block, and the loss


@pytest.mark.parametrize(
    "settings",
    [
        "train.compile=false",
        "optim.name=muon parallel.shard=full parallel.shard_size=4",
        "model.activations_checkpoint_granularity=full parallel.context=2 parallel.pipeline=2",
        pytest.param("train.precision=fp8 model.reset_attention_mask=true", marks=pytest.mark.newest),
    ],
)
def test_so_it_is_with_other_ways_to_compute(call, h100, settings):
    assert 1 <= rehearsed(call, h100, 8, "+exp=llama_1b", *settings.split())[2] <= 1.1


@pytest.mark.newest
def test_so_it_is_with_linear_attention(call, h100):
    if obstacle := fla.obstacle((9, 0), decays_by_channel=False):
        pytest.skip(obstacle)
    assert 1 <= rehearsed(call, h100, 8, "+exp=hybrid_1b")[2] <= 1.1


@pytest.fixture
def llama_8b(call, tmp_path):
    """A rehearsal reads only the config of the model that a run starts from."""
    (tmp_path / "llama").mkdir()
    config = write_config(composed(call, ["model=llama_8b"]).model, LLAMA, 8192)
    (tmp_path / "llama/config.json").write_text(json.dumps(config))
    return "init_from=llama"


def test_so_it_is_with_a_teacher(call, h100, llama_8b):
    given = "model.hidden_size", "model.ffn_hidden_size"
    config, _, ratio = rehearsed(call, h100, 64, "+exp=llama_4b_pruned", llama_8b, given=given)
    assert round(model_size(config).parameters / 1e9, 2) == 4.51
    assert 1 <= ratio <= 1.1


def test_lora_on_llama_8b_fits_one_h100(call, h100, llama_8b):
    batch = "train.seq_length=4096", "train.micro_batch_size=1", "train.global_batch_size=2"
    assert 1 <= rehearsed(call, h100, 1, "recipe=lora", llama_8b, *batch)[2] <= 1.1
