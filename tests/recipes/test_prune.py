"""`recipe=prune`: transformers' logits of models with planted dead parts are those of the pruned ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from shardwright.conf.schema import ParallelConfig
from shardwright.convert.source import open_model
from shardwright.launch.build_trainer import build_trainer
from shardwright.launch.local import run_ranks
from shardwright.prune.choice import _best_layers
from shardwright.tools import convert, plan, verify
from tests.convert.families import CASES, TOKENS, difference, our_logits, reload, save_model, their_logits
from tests.recipes.support import planned as start_of
from tests.support import ANY_DEPTH, assert_identical, assert_tensors_agree, column, stored_tensors

PRUNE = "recipe=prune", "+recipe_options.calibration_samples=3"
RUN = [setting for setting in ANY_DEPTH if not setting.startswith("model.")]


def _first_logits_and_weights(world, starts):
    results = []
    for start in starts:
        trainer = build_trainer(world, start)
        (model,) = trainer.stages
        with torch.no_grad():
            logits = model.eval().output(model.hidden(TOKENS.T)).transpose(0, 1).numpy()
        results.append((logits, {name: tensor.numpy() for name, tensor in model.state_dict().items()}))
    return results


@pytest.fixture
def pruned(call, monkeypatch, text):
    """The logits and the weights that runs begin with, for pairs of a model and its new shape."""

    def pruned(*runs):
        common = *PRUNE, *RUN, f"data.path={text}", "train.seq_length=64"
        starts = [
            start_of(call, monkeypatch, *common, f"init_from={source}", *(f"model.{key}" for key in shape.split()))
            for source, shape in runs
        ]
        for start in starts:
            start.folder.mkdir(exist_ok=True)
        (results,) = run_ranks(ParallelConfig(data=1), _first_logits_and_weights, starts)
        return [(torch.from_numpy(logits), weights) for logits, weights in results]

    return pruned


def planted(case, tokenizer, kill, **changes):
    folder = save_model(case, Path(case), tokenizer, **changes)
    model = reload(folder)
    kill(model)
    model.save_pretrained(folder)
    return folder


def kill_columns(linear, parts, dead):
    linear.weight.view(len(linear.weight), parts, -1)[:, dead] = 0


def kill_dense(model):
    """Layer 1, the second key-value head and one query head of each other, and every fourth neuron, by layer."""
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        attention.v_proj.weight.view(4, -1)[(number + 1) % 4] = 0
        kill_columns(attention.o_proj, 8, [2 * group + (group + number) % 2 for group in range(4)])
        mlp.up_proj.weight[number::8] = 0
        mlp.down_proj.weight[:, number + 4 :: 8] = 0
    model.model.layers[1].self_attn.o_proj.weight.zero_()
    model.model.layers[1].mlp.down_proj.weight.zero_()


def kill_latent_and_experts(model):
    for number, layer in enumerate(model.model.layers):
        kill_columns(layer.self_attn.o_proj, 8, [number, 4, 6, 7])
        if number:
            for expert, down in enumerate(layer.mlp.experts.down_proj):
                down[:, expert % 3 :: 3] = 0
            layer.mlp.shared_experts.down_proj.weight[:, number % 3 :: 3] = 0
            layer.mlp.gate.e_score_correction_bias[[0, 3, 5, 6]] = -9  # They are never chosen.


def kill_hybrid(model):
    for number, layer in enumerate(model.model.layers):
        projection = layer.linear_attn.out_proj if hasattr(layer, "linear_attn") else layer.self_attn.o_proj
        kill_columns(projection, 8, [] if hasattr(layer, "linear_attn") else [1, 2, 4, 7])
        if number in (1, 2):
            projection.weight.zero_()
            layer.mlp.down_proj.weight.zero_()


def test_removing_dead_layers_heads_neurons_and_experts_leaves_the_logits(pruned, tokenizer):
    dense = "num_layers=3 num_attention_heads=3 num_query_groups=3 ffn_hidden_size=48"
    full, linear = "full_attention", "linear_attention"
    runs = [
        (planted("qwen3", tokenizer, kill_dense, num_hidden_layers=4, num_key_value_heads=4), dense),
        (
            planted("deepseek_v3", tokenizer, kill_latent_and_experts, n_group=1, topk_group=1),
            "num_attention_heads=4 num_moe_experts=4 moe_ffn_hidden_size=16",
        ),
        (
            planted("qwen3_5", tokenizer, kill_hybrid, num_hidden_layers=6, layer_types=[linear, full] * 3),
            "num_layers=4 num_attention_heads=4",
        ),
    ]
    for (source, _), (logits, _) in zip(runs, pruned(*runs), strict=True):
        assert difference(logits, their_logits(source)) < 1e-4, source


def test_the_same_shape_changes_nothing_and_every_family_can_lose_channels_heads_and_neurons(pruned, tokenizer):
    cases = "gpt2", "olmo2", "gemma3", "gpt_oss", "kimi_linear", "qwen3_next", "glm4_moe"
    sources = [save_model(case, Path(case), tokenizer) for case in cases]
    for source, (logits, _) in zip(sources, pruned(*((source, "hidden_size=32") for source in sources)), strict=True):
        assert torch.equal(logits, our_logits(source))

    smaller = "hidden_size=24 num_attention_heads=4 ffn_hidden_size=16"
    runs = [(source, smaller + " moe_ffn_hidden_size=8" * ("moe" in str(CASES[source.name]))) for source in sources]
    for source, (logits, weights) in zip(sources, pruned(*runs), strict=True):
        table = open_model(str(source)).tensors["embedding.words.weight"].load().numpy()
        if source.name == "gemma3":  # It multiplies its embedding by √hidden_size.
            table = table * np.float32((32 / 24) ** 0.5)
        kept = np.isin(table[0], weights["embedding.words.weight"][0])
        assert logits.isfinite().all()
        assert np.array_equal(table[:, kept], weights["embedding.words.weight"][:301])


def test_removing_dead_channels_leaves_the_logits_since_the_gains_make_up_for_them(pruned, tokenizer):
    def kill(model):
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight[::4] = 0
        model.model.embed_tokens.weight[:, ::4] = 0

    # Gemma multiplies its tied embedding by √hidden_size.
    sources = [planted(case, tokenizer, kill, rms_norm_eps=1e-9) for case in ("mistral", "gemma2")]
    for source, (logits, _) in zip(sources, pruned(*((source, "hidden_size=24") for source in sources)), strict=True):
        assert difference(logits, their_logits(source)) < 1e-4, source


def test_the_layers_that_stay_keep_the_pattern_of_kinds(tokenizer, tmp_path):
    spec = open_model(str(save_model("gemma2", tmp_path, tokenizer, num_hidden_layers=6))).spec
    assert _best_layers([1, 9, 2, 8, 7, 3], spec, 2) == [0, 1]
    assert _best_layers([1, 9, 2, 8, 7, 4], spec, 2) == [4, 5]
    assert _best_layers([1, 9, 2, 8, 7, 3], spec, 4) == [0, 1, 2, 3]


def test_the_choice_and_the_run_are_the_same_on_any_layout_and_after_the_original_has_moved(train, tokenizer, call):
    save_model("qwen3_moe", Path("original"), tokenizer, num_hidden_layers=4, num_experts=8)
    shape = "num_layers=2 hidden_size=24 num_attention_heads=4 num_moe_experts=4 moe_ffn_hidden_size=16"
    settings = [*RUN, *PRUNE, *(f"model.{key}" for key in shape.split()), "train.micro_batch_size=2"]
    settings += ["train.skip_steps=[1]", "checkpoint.milestone_every=1"]
    out = train("whole", "init_from=original", settings=settings).out
    assert "Pruned  without these layers" in out
    train("run", "init_from=original", "parallel.tensor=2", "parallel.expert=2", "train.stop_at=3", settings=settings)
    assert_identical(stored_tensors("run", 1), stored_tensors("whole", 1))
    shutil.move("original", "moved")
    train("run", "init_from=moved", "parallel.pipeline=2", settings=settings)
    assert column("run")[1:] == pytest.approx(column("whole")[1:], rel=2e-5)
    assert_tensors_agree(stored_tensors("run", 6), stored_tensors("whole", 6))
    assert call(convert.main, "run", "out", "--to=hf").code == 0


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("", "needs the model's new shape. Set one or more of model.num_layers, "),
        ("model.num_layers=1 model.ffn_hidden_size=65", "model.ffn_hidden_size=65 is above the 64 of init_from"),
        ("model.num_attention_heads=6 model.num_query_groups=1", "model.num_attention_heads can be at most 4"),
        ("model.num_layers=1 model.num_query_groups=null", "model.num_query_groups=null stands for 8, which is above"),
        ("model.num_layers=1 model.activation=gelu", "model.activation is swiglu there"),
        ("model.num_layers=1 init_from=null", "give that as init_from"),
    ],
)
def test_a_shape_that_is_not_smaller_is_refused(shape, message, planned, tokenizer):
    save_model("llama", Path("original"), tokenizer)
    assert message in planned("run", *PRUNE, "init_from=original", *shape.split(), settings=RUN)


def test_the_shipped_experiment_is_verified_planned_and_trains_on_conversations(train, call, chat_tokenizer, chats):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 302}
    save_model("mistral", Path("runs/tiny"), chat_tokenizer, **sizes)
    result = call(verify.main, "+exp=tiny_distill", "train.seq_length=16", "parallel.pipeline=2")
    assert result.code == 0, result.err
    assert call(plan.main, "+exp=tiny_distill", "--gpus=1").code == 0
    chat = "+recipe_options.conversations=true", f"data.path={chats}", "train.steps=1"
    train("run", *chat, settings=["+exp=tiny_distill", PRUNE[1]])
    assert stored_tensors("run", 1)["weight/decoder.layers.2.mlp.fc2.weight"].shape == (64, 160)
