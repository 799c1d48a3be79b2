"""`recipe=lora` against PEFT."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardwright.launch.inherit import resolve_models
from shardwright.models.flops import training_flops
from shardwright.plan.state import model_size
from shardwright.tools import convert, generate, plan, replay, verify
from tests.convert.families import TOKENS, difference, our_logits, reload, save_model, their_logits
from tests.launch.test_plan import composed
from tests.recipes.test_prune import RUN
from tests.support import assert_identical, assert_tensors_agree, column, stored_tensors

LORA = "recipe=lora", "+recipe_options.rank=4", "+recipe_options.alpha=6"


@pytest.fixture
def lora(train, tokenizer):
    """Train adapters for the model in `base`, which is made if `case` names one."""

    def lora(name, *overrides, case=None, **options):
        if case:
            save_model(case, Path("base"), tokenizer)
        return train(name, *overrides, settings=[*RUN, *LORA, "init_from=base", "optim.lr=0.05"], **options)

    return lora


def in_peft(base, adapter, is_trainable=False):
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(reload(base), adapter, is_trainable=is_trainable)


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("llama", "*"),
        ("gpt2", "*"),
        ("phi3", '[qkv,"layers.1.mlp.*"]'),
        ("mixtral", "*"),
        ("deepseek_v3", "*"),
        ("qwen3_5", "*"),
        *(
            pytest.param(case, targets, marks=pytest.mark.slow)
            for case, targets in {
                "gpt_neox": "*",
                "qwen3_moe": "*",
                "qwen3_next": "*",
                "qwen3_5_moe": "[attention.*,shared.*]",
                "glm4_moe": "*",
                "olmo_hybrid": "*",
                "gpt_oss": "attention.*",
            }.items()
        ),
    ],
)
def test_an_adapter_gives_our_logits_in_peft_and_merged_in_transformers(case, targets, lora, call):
    lora("run", f"+recipe_options.targets={targets}", "train.steps=2", case=case)
    for to in ("hf", "peft"):
        result = call(convert.main, "run", to, f"--to={to}", *["--no-verify"] * (to == "hf"))
        assert result.code == 0, result.err
    assert call(convert.main, "run", "peft", "--to=peft", "--overwrite").code == 0
    ours = our_logits("run")
    assert difference(ours, their_logits("base")) > 1e-2
    assert difference(their_logits("hf"), ours) < 1e-4
    assert difference(in_peft("base", "peft")(TOKENS).logits, ours) < 1e-4


def test_the_run_computes_what_is_merged_and_its_gradients_are_those_of_peft(lora, call):
    """Adam's first moment gives the gradient of step 3, since beta1 is 0. A fused matrix's parts share their A."""
    from shardwright.tools import batch

    settings = "optim.beta1=0", "optim.clip_grad=0", "checkpoint.milestone_every=2", "train.steps=3"
    lora("run", *settings, "parallel.tensor=2", case="llama")
    assert call(convert.main, "run/checkpoints/step_00000002", "peft", "--to=peft").code == 0
    lines = call(batch.main, "run", "--step=3", "--json").out.splitlines()
    ids = torch.tensor([json.loads(line)["tokens"] for line in lines])
    model = in_peft("base", "peft", is_trainable=True)
    loss = model(ids, labels=ids).loss
    loss.backward()
    assert column("run")[2] == pytest.approx(loss.item(), rel=1e-5)

    def gradients(layer, factor, *modules):
        names = (
            f"base_model.model.model.layers.{layer}.{module}_proj.lora_{factor}.default.weight" for module in modules
        )
        return [model.get_parameter(name).grad for name in names]

    theirs = {}
    for layer in range(2):
        parts = {
            "attention.qkv": ["self_attn.q", "self_attn.k", "self_attn.v"],
            "attention.proj": ["self_attn.o"],
            "mlp.fc1": ["mlp.up", "mlp.gate"],
            "mlp.fc2": ["mlp.down"],
        }
        for name, modules in parts.items():
            groups = 2 if name == "attention.qkv" else 1
            b = torch.cat([part.unflatten(0, (groups, -1)) for part in gradients(layer, "B", *modules)], 1)
            theirs[f"exp_avg/decoder.layers.{layer}.{name}.lora.a.weight"] = sum(gradients(layer, "A", *modules))
            theirs[f"exp_avg/decoder.layers.{layer}.{name}.lora.b.weight"] = b.flatten(0, 1)
    ours = {name: tensor for name, tensor in stored_tensors("run", 3).items() if name.startswith("exp_avg/")}
    assert_tensors_agree(ours, theirs)


@pytest.mark.parametrize(
    ("case", "first", "second", "more"),
    [
        (
            "deepseek_v3",
            "tensor=2 sequence=true expert=2",
            "data=2 shard=full pipeline=2",
            "optim.name=muon model.activations_checkpoint_granularity=full",
        ),
        ("tied llama", "pipeline=2 context=2", "data=2 shard=full", "+recipe_options.targets=layers.1.*"),
    ],
)
def test_it_is_the_same_run_with_stages_a_resume_and_another_layout(case, first, second, more, train, tokenizer):
    save_model(case, Path("base"), tokenizer)
    settings = [*(key for key in RUN if "train.steps" not in key), *LORA, "init_from=base", *more.split()]
    settings += ["stages=[{steps:2},{steps:2,train:{seq_length:32}}]", "train.micro_batch_size=2"]
    train("whole", settings=settings)
    train("run", *(f"parallel.{key}" for key in first.split()), "train.stop_at=3", settings=settings)
    train("run", *(f"parallel.{key}" for key in second.split()), settings=settings)
    assert column("run") == pytest.approx(column("whole"), rel=2e-5)
    assert_tensors_agree(stored_tensors("run", 4), stored_tensors("whole", 4))
    assert all(".lora." in name for name in stored_tensors("run", 4))


def test_deterministic_mode_keeps_its_bits_and_a_run_replays(lora, call):
    lora("one", "train.deterministic=true", "train.steps=2", case="mixtral")
    lora("two", "train.deterministic=true", "train.steps=2", "parallel.data=2")
    assert_identical(stored_tensors("two", 2), stored_tensors("one", 2))
    assert call(replay.main, "one", "--steps=2").code == 0


def test_a_base_may_move_and_must_not_change(lora, call, tokenizer):
    lora("run", "train.stop_at=1", case="llama")
    wanted = our_logits("run")
    assert "would remove the source" in call(convert.main, "run", "base", "--to=hf", "--overwrite").err
    shutil.move("base", "moved")
    assert "their base is gone from" in call(generate.main, "run").err
    save_model("llama", Path("base"), tokenizer, torch.bfloat16)
    for error in (lora("run", "run.allow_changes=true", ok=False).err, call(convert.main, "run", "x", "--to=hf").err):
        assert "has other weights than the base that the LoRA adapters" in error
    Path("run/base").symlink_to("../moved")
    assert torch.equal(our_logits("run"), wanted)
    Path("run/base").unlink()
    lora("run", "init_from=moved", "train.stop_at=2")
    assert call(convert.main, "run", "merged", "--to=shardwright").code == 0
    shutil.rmtree("moved")
    assert our_logits("merged").isfinite().all()


def test_other_runs_start_from_the_merged_model_and_conversations_keep_their_template(
    train, trained, call, chat_tokenizer, chats
):
    save_model("llama", Path("base"), chat_tokenizer, vocab_size=302)
    chat = [*RUN, f"data.path={chats}", "train.seq_length=96", "train.steps=2", "data.val_fraction=0.2"]
    adapt = *LORA, "+recipe_options.conversations=true"
    train("first", *chat, *adapt, "init_from=base", settings=[])
    train("second", *chat, *adapt, "init_from=first", settings=[])
    train("full", *chat, "recipe=finetune", "init_from=second", settings=[])
    for earlier, later in (("first", "second"), ("second", "full")):
        at_step_0 = json.loads(Path(later, "metrics.jsonl").read_text().splitlines()[0])
        assert at_step_0["val_loss"] == pytest.approx(column(earlier, "val_loss")[-1], rel=1e-5)
    assert call(convert.main, "first", "peft", "--to=peft", "--dtype=bfloat16").code == 0
    assert {tensor.dtype for tensor in load_file("peft/adapter_model.safetensors").values()} == {torch.bfloat16}
    assert "<|im_start|>" in "".join(
        path.read_text() for path in Path("peft").glob("*") if path.suffix != ".safetensors"
    )
    assert str(Path.cwd()) not in Path("peft/adapter_config.json").read_text()


def test_bad_input_is_refused(lora, call):
    error = lora("run", "+recipe_options.targets=[qkv,q_proj]", case="mixtral", ok=False).err
    assert "q_proj in recipe_options.targets matches no matrix" in error
    assert "attention.proj, mlp.experts.fc1" in error
    assert "starts from a trained model" in lora("run", "init_from=null", ok=False).err
    assert "has no LoRA adapters" in call(convert.main, "base", "out", "--to=peft").err
    lora("some", "+recipe_options.targets=1.mlp.*", "train.steps=1")
    assert "experts of all layers or of none" in call(convert.main, "some", "out", "--to=peft").err
    error = lora("some", "+recipe_options.targets=1.mlp.*", "++recipe_options.alpha=8", ok=False).err
    assert "recipe_options.alpha was 6 and is now 8" in error.replace(".0", "")
    assert "model.transforms" not in error
    assert "matches no adapter" in lora("run", 'optim.groups=[{pattern:"*.qkv.weight",freeze:true}]', ok=False).err
    lora("longer", "model.rotary_base=5", "train.steps=1")
    assert "another model.rotary_base than its base" in call(convert.main, "longer", "out", "--to=peft").err


@pytest.mark.parametrize(("case", "targets"), [("qwen3_5_moe", "fc2"), ("gpt_oss", "*"), ("kimi_linear", "qkv")])
def test_adapters_that_peft_would_ignore_are_refused(case, targets, lora, call):
    lora("run", f"+recipe_options.targets={targets}", "train.steps=1", case=case)
    assert "PEFT would ignore" in call(convert.main, "run", "out", "--to=peft").err


def test_it_is_verified_and_planned(call):
    small = "+exp=tiny", "moe=deepseek", "train.seq_length=16", "recipe=lora"
    result = call(verify.main, *small, "parallel.tensor=2", "parallel.expert=2")
    assert (result.code, result.err) == (0, "")
    assert call(plan.main, "+exp=tiny", "recipe=lora", "--gpus=1").code == 0

    full, adapted = (
        resolve_models(composed(call, ["+exp=tiny", "model.vocab_size=2048", f"recipe={recipe}"]), ())
        for recipe in ("pretrain", "lora")
    )
    adapters = 4 * 16 * ((128 + 256) + (128 + 128) + (128 + 768) + (384 + 128))
    assert model_size(adapted) == (model_size(full).parameters + adapters, 12 * adapters)
    attention = 4 * 4 * 128 * 128
    assert training_flops(adapted) == 2 * (training_flops(full) / 3 - attention) + 3 * attention
