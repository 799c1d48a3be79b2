from pathlib import Path

import pytest

from shardwright.errors import UserError
from shardwright.launch import command
from shardwright.launch.checks import check
from shardwright.launch.machine import fit_to_machine
from shardwright.models.spec import model_spec
from tests.support import ROOT, python, small_config


@pytest.fixture
def compose(call, monkeypatch):
    """Return the checked config of a command line, or else its error message."""

    def compose(*arguments):
        found = []
        monkeypatch.setattr(command, "resolve_config", lambda config, given: check(config) or config)
        monkeypatch.setattr(command, "launch", found.append)
        result = call(command.main, *arguments)
        assert bool(found) == (result.code == 0)
        assert "Traceback" not in result.err
        return found[0] if found else result.err

    return compose


@pytest.mark.parametrize(
    ("experiment", "layers", "normalization"),
    [
        ("tiny", 4, "rmsnorm"),
        ("gpt2_124m", 12, "layernorm"),
        ("llama_1b", 16, "rmsnorm"),
        ("llama_8b", 32, "rmsnorm"),
    ],
)
def test_an_experiment_composes_and_fits_eight_gpus(compose, experiment, layers, normalization):
    config = compose(f"+exp={experiment}", "data.path=web")
    assert (config.model.num_layers, config.model.normalization) == (layers, normalization)
    config = fit_to_machine(config, 8, None)
    assert (config.parallel.world_size, config.train.precision, config.train.compile) == (8, "bf16", True)


@pytest.mark.parametrize(("experiment", "gpus"), [("tiny_moe", 2), ("mixtral_8x7b", 64), ("mixtral_8x7b", 256)])
def test_a_mixture_experiment_composes_and_fits_its_gpus(compose, experiment, gpus):
    config = fit_to_machine(compose(f"+exp={experiment}", "data.path=web"), gpus, None)
    assert (config.parallel.world_size, config.model.num_moe_experts, config.model.moe_top_k) == (gpus, 8, 2)


@pytest.mark.parametrize(("style", "router"), [("switch", "sinkhorn"), ("mixtral", "softmax"), ("deepseek", "sigmoid")])
def test_a_mixture_style_acts_on_any_model_and_names_the_run(compose, style, router):
    config = compose("+exp=tiny_moe", "model=gpt2_124m", f"moe={style}", "parallel.expert=2")
    assert (config.model.router, len(model_spec(config.model).moe_layers)) == (router, 12)
    assert config.run.name == f"tiny_moe-model_gpt2_124m-moe_{style}"


def test_a_preset_on_the_command_line_beats_the_experiments(compose):
    config = compose("+exp=tiny", "model=gpt2_124m", "optim=wsd")
    assert (config.model.num_layers, config.model.activation, config.optim.schedule) == (12, "gelu", "wsd")


@pytest.mark.parametrize(
    ("arguments", "messages"),
    [
        (["optim.lrr=1", "train.step=3"], ["the nearest is optim.lr", "the nearest is train.steps"]),
        (["+lr=1"], ["no key lr; the nearest is optim.lr"]),
        (
            ["train.steps=many", "optim.beta1=1", "train.compile=1"],
            ["whole number", "below 1", "true or false"],
        ),
        (["train.steps=2.5"], ["whole number"]),
        (["optim.lr=nan"], ["optim.lr must be a number"]),
        (["model.activation=relu"], ["gelu or approx-gelu or squared-relu"]),
        (["model=lama"], ["llama_1b"]),
        (["+exp=llama_1b"], ["data.path has no value"]),
        (["+exp=tinny"], ["Could not find 'exp/tinny'", "tiny"]),
        (["exp=tiny"], ["+exp=NAME"]),
        (["data.path=s-{0..3}.tar"], ["quote a value with braces"]),
        (["seed=${nowhere}"], ["nowhere"]),
        (["xyzzy=1"], ["no key xyzzy; --help lists"]),
        (["seed=1,2"], ["--multirun"]),
        (["run.name=../x"], ["plain name"]),
        (
            [
                "parallel.tensor=3",
                "parallel.pipeline=5",
                "parallel.sequence=true",
                "train.micro_batch_size=3",
            ],
            [
                "parallel.tensor=3 must divide model.num_attention_heads=4 and model.num_query_groups=2; 2 would",
                "use at most 4",
                "126 or 129 would work",
                "for train.global_batch_size, 6 or 9 would work; for train.micro_batch_size, 2 or 4 would work",
            ],
        ),
        (["parallel.pipeline=2", "parallel.virtual_pipeline=3"], ["for virtual_pipeline, use at most 2"]),
        (["parallel.pipeline=2", "parallel.virtual_pipeline=2", "train.micro_batch_size=8"], ["interleaved"]),
        (["model.arch=retro", "parallel.context=2", "train.seq_length=100"], ["another rank", "128 would work"]),
        (["model.arch=retro", "model.dec_cross_attention=[4]", "model.enc_cross_attention=[2]"], ["is 3", "is 1"]),
        (["model.layer_type=retrieval_decoder"], ["needs model.arch=retro"]),
        (["recipe=retrofit", "model.transformer_block_type=post_ln"], ["give it as init_from", "post_ln"]),
        (["+exp=tiny_moe", "moe=null"], ["add '~moe'"]),
        (["+exp=tiny_moe", "parallel.expert=8", "parallel.data=8"], ["2 would work, but changes this MoE's"]),
        (["parallel.context=3"], ["4 attention heads of a tensor rank; 2 or 4 would", "126 or 129 would"]),
        (["moe=mixtral", "parallel.expert=3", "parallel.data=4"], ["num_moe_experts=8; 2 or 4", "3 or 6 would"]),
        (["moe=mixtral", "parallel.tensor=2", "train.seq_length=7"], ["multiple of parallel.tensor=2"]),
        (["moe=mixtral", "model.moe_top_k=9", "model.moe_frequency=5"], ["at most model.num_moe", "no MoE layer"]),
        (["moe=mixtral", "model.moe_top_k=1"], ["the router would not learn"]),
        (["moe=switch", "model.moe_top_k=2"], ["Sinkhorn routing is top-1"]),
        (["moe=switch", "model.onnx_safe=true"], ["cannot export an MoE model"]),
        (["moe=mistral"], ["mixtral"]),
        (["model.decoder_attn_mask_type=padding", "model.layer_type=decoder"], ["the next", "has none"]),
        (["model.layer_type=[encoder,encoder]"], ["give 1, or 4"]),
        (["model.precision=16-mixed", "model.sequence_parallel=true"], ["train.precision=fp16", "parallel.sequence"]),
        (["model.rotary_percentage=0.1"], ["not 3; change model.rotary_percentage"]),
        (["model.rotary_scaling_factor=8", "model.rotary_low_freq_factor=4"], ["must be below"]),
        (["model.parent_model_type=encoder_and_decoder", "parallel.pipeline=2"], ["use parallel.pipeline=1"]),
        (["model.parent_model_type=retro", "model.hidden_steps=32"], ["encoder_or_decoder or", "must be -1"]),
        (["model.embedding_split=hidden", "model.hidden_size=9", "parallel.tensor=2"], ["divide model.hidden_size=9"]),
        (["recipe=upcycle"], ["add moe=mixtral"]),
        (
            ["recipe=upcycle", "moe=switch", "model.moe_ffn_hidden_size=8", "model.moe_capacity_factor=1"],
            ["sum to 1", "copies the dense MLP", "without dropping"],
        ),
        (["init_from=a", "resume_from=b"], ["not both"]),
        (["train.stop_at=2000", "train.skip_steps=[990-1010]"], ["stop_at=2000", "lies past"]),
        (["train.skip_steps=[9-3]"], ["such as 100-110"]),
        (["data.path=[a,b]", "data.weights=[1]"], ["give one for each"]),
    ],
    ids=" ".join,
)
def test_all_mistakes_are_reported_with_their_fixes(compose, arguments, messages):
    error = compose(*arguments)
    assert [message for message in messages if message not in error] == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["parallel.sequence=true"],
        ["parallel.virtual_pipeline=2"],
        ["model.openai_gelu=true"],
        ["model.max_position_embeddings=512"],
        ["model=gpt2_124m", "model.rotary_base=5"],
        ["optim.decay_fraction=0.5"],
        ["optim=constant", "optim.min_lr_ratio=0"],
        ["data.val_path=x", "data.val_fraction=0.5"],
        ["data.weights=[1]"],
        ["parallel.expert=2"],
        ["model.moe_top_k=2"],
        ["moe=mixtral", "model.moe_bias_update_rate=0.1"],
        ["moe=mixtral", "model.ffn_dropout=0.1"],
        ["model.position_embedding_type=xpos", "model.rotary_percentage=0.5"],
        ["model.rotary_original_max_positions=64"],
        ["model.apply_query_key_layer_scaling=true"],
        ["model.masked_softmax_fusion=false"],
        ["model.use_flash_attention=false", "model.layer_number_offset=2"],
        ["model.activations_checkpoint_granularity=selective", "model.activations_checkpoint_num_layers=2"],
        ["model=gpt2_124m", "model.persist_layer_norm=true"],
        ["train.kernels=apex", "model.persist_layer_norm=true"],
        ["model.megatron_legacy=true"],
        ["model.chunk_size=8"],
        ["retrieval.neighbors=3"],
        ["model.arch=retro", "model.turn_off_rop=true", "model.version=2"],
    ],
    ids=" ".join,
)
def test_an_option_that_would_not_act_is_refused(compose, arguments):
    assert f"{arguments[-1].partition('=')[0]} has no effect" in compose(*arguments)


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        ("# @package _global_\r\n\r\noptim:\r\n  lr: 5e-1\r\n", 0.5),
        ("optim:\n  lr: 0.5\n", "# @package _global_"),
        ("---\n# @package _global_\noptim:\n  lr: 0.5\n", "# @package _global_"),
        ("\ufeff# @package _global_\noptim:\n  lr: 0.5\n", "byte order mark"),
        ("# @package _global_\noptim:\n  lrr: 0.5\n", "the nearest is optim.lr"),
        ("# @package _global_\nmodel: gpt2_124m\n", "override /model"),
        ("# @package _global_\noptim: [\n", "mine.yaml"),
    ],
)
def test_a_users_own_experiment_acts_or_is_refused(compose, content, outcome):
    Path("own/exp").mkdir(parents=True)
    Path("own/exp/mine.yaml").write_bytes(content.encode())
    result = compose("--config-dir", "own", "+exp=mine")
    assert outcome in result if isinstance(outcome, str) else result.optim.lr == outcome


def test_a_key_that_a_stage_lacks_is_added_as_the_error_says(compose):
    arguments = ["+exp=tiny_staged", "stages.2.steps=7"]
    error = compose(*arguments, "stages.1.train.micro_batch_size=1", "optim.lrr=1")
    assert "+stages.1.train.micro_batch_size=VALUE" in error
    assert "the nearest is optim.lr" in error
    assert "stages.2.steps" not in error
    stages = compose(*arguments, "+stages.1.train.micro_batch_size=1").stages
    assert (stages[1]["train"]["micro_batch_size"], stages[2]["steps"]) == (1, 7)


@pytest.mark.parametrize(
    ("argument", "example"),
    [("stages.anneal.steps=7", "stages.0.steps"), ("+stages.steps=7", "stages.0"), ("~data.path.a", "data.path.0")],
)
def test_an_entry_of_a_list_is_named_by_its_number(compose, argument, example):
    assert compose("+exp=tiny_staged", argument).rstrip().endswith(f"by its number from 0, as in {example}")


def test_a_run_is_named_by_what_changes_its_results(compose):
    def folder(*arguments):
        return compose("+exp=tiny", *arguments).run.dir

    same = [
        "parallel.tensor=2",
        "train.stop_at=3",
        "train.micro_batch_size=2",
        "eval.every=7",
        "data.workers=2",
        "model.activations_checkpoint_granularity=full",
        "model.embedding_split=hidden",
    ]
    assert folder(*same) == "runs/tiny"
    assert folder("optim.lr=1e-3", "seed=3") == folder("seed=3", "optim.lr=0.001") == "runs/tiny-seed_3-lr_0.001"
    assert folder("moe=mixtral", "train.micro_batch_size=2") == "runs/tiny-moe_mixtral-micro_batch_size_2"
    assert compose("+exp=tiny_moe", "~moe").run.name == "tiny_moe-moe_none"
    assert folder("moe=deepseek", "train.micro_batch_size=2") == "runs/tiny-moe_deepseek"
    assert folder("optim=wsd", "train.seq_length=64") == "runs/tiny-optim_wsd-seq_length_64"
    assert folder("data.path=a/x.jsonl") == folder("data.path=./a/x.jsonl") != folder("data.path=b/x.jsonl")
    assert folder("resume_from=runs/tiny").startswith("runs/tiny-resume_from_tiny_")
    assert folder("data.path='my $(books); é.txt'").startswith("runs/tiny-path_my___books____.txt_")
    assert folder("run.name=2026", "seed=3") == "runs/2026"


@pytest.mark.parametrize(
    ("layout", "gpus", "ranks", "outcome"),
    [
        ({"tensor": 2}, 0, None, 1),
        ({"tensor": 2}, 8, None, 4),
        ({"tensor": 2}, 2, 8, 4),
        ({"data": 2}, 8, None, 2),
        ({"tensor": 2}, 1, None, "has 1 GPU"),
        ({"data": 4}, 2, None, "needs 4"),
        ({"data": 2}, 0, 4, "has 4 ranks"),
        ({}, 3, None, "for parallel.data, 2 or 4 would work"),
    ],
)
def test_the_data_size_fills_the_machine(layout, gpus, ranks, outcome):
    config = small_config(parallel={"data": None} | layout)
    if isinstance(outcome, int):
        assert fit_to_machine(config, gpus, ranks).parallel.data == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            fit_to_machine(config, gpus, ranks)


@pytest.mark.parametrize(
    ("argument", "code"),
    [("--help", 0), ("parallel.tensor=3", 1), ("optim.lrr=1", 1), ("data.path=no*", 1), ("eval.tasks=no.jsonl", 1)],
)
def test_help_and_mistakes_import_no_torch_and_write_nothing(tmp_path, argument, code):
    result = python("-X", "importtime", ROOT / "train.py", "+exp=tiny", argument, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.code == code
    assert "hydra" in imported
    assert "torch" not in imported
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("pipeline", "gpus", "size"), [(1, 0, 8), (2, 0, 4), (3, 0, 1), (1, 4, 2), (2, 16, 1)])
def test_the_default_micro_batch_is_the_largest_that_fills_the_pipeline(pipeline, gpus, size):
    config = small_config(parallel={"data": None, "pipeline": pipeline}, train={"micro_batch_size": None})
    assert fit_to_machine(config, gpus, None).train.micro_batch_size == size


def test_gpus_that_torch_cannot_use_are_not_passed_over(train, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "has 2 GPU(s), and torch" in train("run", ok=False).err
