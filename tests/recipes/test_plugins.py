"""The examples, and a plugin for each other extension point, from a user's own folder."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.nn.utils.rnn import pad_sequence

from shardwright.convert.load import load_model
from shardwright.convert.source import open_model
from shardwright.launch import command
from shardwright.launch.snapshot import snapshot
from shardwright.models.decoder import get_decoder_model
from shardwright.models.init import Initializer
from shardwright.parallel.layers import replicated
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import Matrices, Normal, declaration_of, pieces_of
from shardwright.plugins import load_plugins
from shardwright.tools import batch, convert, generate, plan, verify
from tests.conf.test_flops import assert_flops_are_counted
from tests.convert.families import save_model
from tests.launch.test_plan import assert_within_15_percent, configured
from tests.support import FOUR_LAYERS, LLAMA, column, small_config, stored_tensors

GATED = ["plugins=[gated_attention]", "model.attention=gated", "+model.options.gate_bias=1"]
SMOOTHED = ["plugins=[label_smoothing]", "recipe=label_smoothing", "+recipe_options.smoothing=0.3"]
SPLIT = ["parallel.tensor=2", "parallel.pipeline=2"]
SMALL = ["model.hidden_size=32", "model.ffn_hidden_size=48", "model.num_layers=2", "train.seq_length=16"]
pytestmark = pytest.mark.usefixtures("forget")


@pytest.mark.parametrize("example", [GATED, SMOOTHED], ids=["attention", "loss"])
def test_an_example_trains_split_is_verified_and_planned_and_resumes_on_another_layout(train, call, example):
    assert len(Path(example[0][9:-1] + ".py").read_text().splitlines()) < 80
    train("whole", *example)
    train("run", *example, *SPLIT, "train.stop_at=3")
    train("run", *example, "parallel.context=2")
    for key in ("loss", "grad_norm"):
        assert column("run", key) == pytest.approx(column("whole", key), abs=1e-5)
    result = call(verify.main, *SMALL, *example, *SPLIT, "parallel.sequence=true")
    assert (result.code, result.err) == (0, "")

    def planned(*more):
        one = ["train.micro_batch_size=64", "train.global_batch_size=64", "train.seq_length=2048", "--gpus=1"]
        out = call(plan.main, *one, "model.activations_checkpoint_granularity=null", *more).out
        return sum(map(float, re.findall(r"(?:activations|working) (\d+\.\d)", out)))

    assert planned(*example) > planned() > 0


def test_the_gate_is_counted_declared_and_acts():
    load_plugins(["gated_attention"])
    gated = LLAMA | {"attention": "gated", "options": {"gate_bias": 0.5}, "num_layers": 1}
    assert_flops_are_counted(gated)
    model = small_config(gated).model
    ours, plain = (
        get_decoder_model(ModelParallelConfig(), **vars(each)).layers[0].attention
        for each in (model, replace(model, attention="gqa", options=None))
    )
    assert (ours.gate_bias == 0.5).all()
    assert (declaration_of(ours.gate_bias).decay, declaration_of(ours.gate.weight).decay) == (False, True)
    x = torch.randn(5, 2, 32)
    context = (
        get_decoder_model(ModelParallelConfig(), **vars(model)).new_context((5, 2), x.device).for_layer(ours, 0, 0)
    )
    wanted = plain.mix(x, context).flatten(2) * torch.sigmoid(x @ ours.gate.weight.T + 0.5) @ plain.proj.weight.T
    assert torch.allclose(ours(x, context), wanted, atol=1e-6)


def test_a_recipes_loss_is_trained_on_and_validation_stays_the_cross_entropy(train, call):
    train("run", *SMOOTHED, "optim.lr=0", "model.init_method_std=0.3")
    train("plain", "optim.lr=0", "model.init_method_std=0.3")
    lines = call(batch.main, "run", "--step=1", "--json").out.splitlines()
    ids = torch.tensor([json.loads(line)["tokens"] for line in lines]).T
    module = load_model(open_model("run"), torch.device("cpu"))
    logs = module.output(module.hidden(ids[:-1])).log_softmax(-1)
    wanted = 0.7 * F.nll_loss(logs.flatten(0, 1), ids[1:].flatten()) - 0.3 * logs.mean()
    assert column("run")[0] == pytest.approx(wanted.item(), rel=1e-5) != column("plain")[0]
    assert column("run", "val_loss") == column("plain", "val_loss")


def test_a_checkpoint_names_its_plugins_and_never_imports_them(train, call, forget):
    train("run", *GATED, "train.stop_at=2")
    forget()
    asking = [
        train("run", *GATED[1:], ok=False),
        train("fork", "init_from=run", ok=False),
        call(generate.main, "run"),
        call(convert.main, "run", "out", "--to=shardwright"),
    ]
    assert all("plugins=[gated_attention]" in each.err and "--plugins gated_attention" in each.err for each in asking)
    assert "gated_attention" not in sys.modules
    assert call(generate.main, "run", "--plugins", "gated_attention").code == 0
    assert "model.attention=gated (it has gqa)" in call(convert.main, "run", "out", "--to=hf").err
    assert "gate_bias is 1 there" in train("fork", "init_from=run", "+model.options.gate_bias=2", ok=False).err
    train("fork", "init_from=run", GATED[0])
    assert yaml.safe_load(Path("fork/config.yaml").read_text())["model"]["options"] == {"gate_bias": 1}


def test_a_default_that_changes_under_a_run_is_noticed(train, forget):
    train("run", *SMOOTHED[:2], "train.stop_at=2")
    forget()
    Path("label_smoothing.py").write_text(Path("label_smoothing.py").read_text().replace("= 0.1", "= 0.25"))
    assert "recipe_options.smoothing was 0.1 and is now 0.25" in train("run", *SMOOTHED[:2], ok=False).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plugins=[nowhere.near]"], "there is no plugin nowhere.near"),
        (["plugins=[./gated_attention.py]"], "such as my.module"),
        (GATED[1:], "model.attention must be gqa or gated_delta_net or kda or mla, not 'gated'; plugins="),
        ([*GATED, "+model.options.gate_bais=1"], "no model.options.gate_bais; its options are gate_bias"),
        ([*GATED[:2], "+model.options.gate_bias=high"], "model.options.gate_bias must be a number"),
        ([*GATED, "model.headscale=true"], "the gate scales each head already"),
        ([*SMOOTHED[:2], "+recipe_options.smoothing=2"], "must be at least 0 and below 1"),
        (["plugins=[parts]", "model.activation=mish", "model.openai_gelu=true"], "openai_gelu has no effect"),
        (["plugins=[parts]", "model.mlp=narrow", "moe=mixtral"], "model.mlp has no effect"),
        (["plugins=[parts]", "model.normalization=dyt", "model.transformer_block_type=normformer"], "use pre_ln"),
        (["plugins=[twice]"], "model.activation=gelu is registered twice"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_with_a_plugin_is_named(call, arguments, message):
    Path("twice.py").write_text("from shardwright.registry import ACTIVATIONS\nACTIVATIONS.add('gelu', object)")
    result = call(command.main, *arguments)
    assert result.code == 1
    assert message in result.err


def test_an_mlp_a_norm_an_activation_and_a_trainable_set_come_from_one_file(train, call):
    parts = ["plugins=[parts]", "model.mlp=narrow", "model.normalization=dyt", "model.activation=mish"]
    result = call(verify.main, *SMALL, *parts, "model.qk_layernorm=true", "parallel.tensor=2")
    assert (result.code, result.err) == (0, "")
    train("base", *parts, FOUR_LAYERS, "train.steps=2", "model.share_embeddings_and_output_weights=true")
    train("run", parts[0], FOUR_LAYERS, "init_from=base", "recipe=only_mlps", "parallel.pipeline=2")
    before, after = stored_tensors("base", 2), stored_tensors("run", 6)
    moved = {name for name in after if name.startswith("weight/") and not torch.equal(before[name], after[name])}
    mlps = {f"weight/decoder.layers.{n}.mlp.{each}.weight" for n in (0, 3) for each in (0, 2)}
    assert moved == mlps | {"weight/embedding.words.weight"}  # which the output layer is tied to
    assert yaml.safe_load(Path("run/config.yaml").read_text())["recipe_options"] == {"layers": [0, 3]}


def test_a_recipe_masks_labels_and_brings_its_loss_an_extra(train, call):
    recipe = ["plugins=[parts]", "recipe=even_labels"]
    train("run", *recipe, "parallel.context=2", "optim.lr=0", "train.steps=1", "model.init_method_std=0.3")
    samples = [json.loads(line) for line in call(batch.main, "run", "--step=1", "--json").out.splitlines()]
    ids, counted = (pad_sequence([torch.tensor(each[key]) for each in samples]) for key in ("tokens", "counted"))
    assert torch.equal(counted[1:16], ids[1:16] % 2 == 0)  # the last is only a label, and so absent if it is masked
    module = load_model(open_model("run"), torch.device("cpu"))
    wanted = 3 * F.cross_entropy(module.output(module.hidden(ids[:-1]))[counted[1:]], ids[1:][counted[1:]])
    assert column("run") == pytest.approx([wanted.item()], rel=1e-5)


def test_an_attention_of_its_own_is_planned_and_refuses_what_it_does_not_obey(call):
    bare = ["plugins=[parts]", "model.attention=bare", "model.num_query_groups=null"]
    assert call(plan.main, *bare, "model.position_embedding_type=none", "--gpus=1").code == 0
    error = call(command.main, *bare, "model.sliding_window=4", "model.attention_dropout=0.1", "recipe=finetune").err
    for key in ("sliding_window", "attention_dropout", "position_embedding_type"):
        assert f"model.{key} has no effect with model.attention=bare" in error
    assert "has no document masks" in error


def test_a_family_comes_from_a_plugin(call, tokenizer):
    config = save_model("llama", Path("model"), tokenizer) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "alpaca"}))
    assert "'alpaca'" in call(generate.main, "./model").err
    assert call(generate.main, "./model", "--plugins", "parts").code == 0


def test_a_job_has_its_plugins_as_they_were_submitted():
    Path("lab/data").mkdir(parents=True)
    shutil.move("label_smoothing.py", "lab")
    Path("run").mkdir()
    load_plugins(["lab.label_smoothing", "gated_attention"])
    snapshot(Path("run"), ["lab.label_smoothing", "gated_attention"])
    for name in ("lab/label_smoothing.py", "gated_attention.py"):
        submitted = Path(name).read_text()
        Path(name).write_text("edited")
        assert Path("run/code", name).read_text() == submitted
    assert Path("run/code/lab/data").resolve() == Path("lab/data").resolve()


def test_a_parameter_is_filled_as_it_declares_whatever_its_name_and_shape():
    config, module = ModelParallelConfig(), torch.nn.Module()
    module.bias, module.noise = replicated(config, 3, init=2), replicated(config, 900, init=Normal())
    module.cube = replicated(config, 2, 3, 4, init=lambda: torch.arange(24).view(2, 3, 4))
    Initializer(small_config().model, 0).fill(pieces_of(module))
    assert (module.bias.tolist(), module.cube.flatten().tolist()) == ([2] * 3, list(range(24)))
    assert module.noise.std().item() == pytest.approx(0.2, rel=0.1)
    module.gain = replicated(config, 3)
    with pytest.raises(ValueError, match="the vector gain has no first value"):
        Initializer(small_config().model, 0).fill(pieces_of(module))


def test_fused_weights_declare_their_logical_matrices():
    model = small_config(LLAMA | {"num_moe_experts": 4, "moe_frequency": 2}).model
    dense, moe, *_ = get_decoder_model(ModelParallelConfig(), **vars(model)).layers
    found = [declaration_of(each.weight).matrices for each in (dense.attention.qkv, dense.mlp.fc1, moe.mlp.experts.fc1)]
    assert found == [Matrices((16, 8, 8), groups=2), Matrices((48, 48)), Matrices((48, 48), experts=4)]


def test_the_planner_prices_each_layer_of_a_plugin_that_builds_by_the_layers_number():
    shutil.copy(Path(__file__).with_name("by_number.py"), "by_number.py")
    load_plugins(["by_number"])
    config = configured(LLAMA | {"num_layers": 6, "attention": "by_number"}, {"pipeline": 2})
    assert_within_15_percent({"by number": replace(config, plugins=["by_number"])})
