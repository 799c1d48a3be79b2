"""What a run says at its start about the formats that its model exports to."""

from itertools import chain

import pytest

from shardwright.convert.formats import describe_formats
from shardwright.convert.source import open_model
from shardwright.launch import command
from shardwright.tools import convert as tool
from tests.convert.families import YARN, difference, our_logits, save_model, their_logits
from tests.launch.test_plan import composed
from tests.options import COMPUTATION, EMBEDDING, FUNCTION
from tests.support import ROOT, small_config


@pytest.mark.parametrize("case", ["qwen2", "mistral", "gpt2", "qwen3 with yarn", "deepseek_v3"])
def test_the_formats_that_are_named_are_those_that_convert_writes(case, original, call):
    line = describe_formats(open_model(str(original(case))).checkpoint.config)
    for name in ("hf", "gguf", "megatron", "mindspore"):
        flags = ["--no-verify"] * (name == "hf")
        assert (call(tool.main, original(case), f"{name}.ckpt", "--to", name, *flags).code == 0) == (name in line)


def test_a_dry_run_says_why_a_model_has_no_export(call):
    def last_line(*overrides):
        result = call(command.main, "+exp=tiny", *overrides, "launcher=slurm", "launcher.dry_run=true")
        return result.out.splitlines()[-1]

    assert last_line() == "# Formats exports to hf (llama), gguf, megatron"
    assert "exports to no other format. In the way of hf's" in last_line("model.headscale=true")
    with_sinkhorn = last_line("model.num_moe_experts=4")
    assert "exports to no other format" in with_sinkhorn and "model.moe_router=sinkhorn" in with_sinkhorn
    yarn = "{rotary_scaling_type:yarn,rotary_scaling_factor:2}"
    assert last_line(f"stages=[{{steps:2}},{{steps:2,model:{yarn}}}]") == "# Formats exports to hf (llama), gguf"


def test_every_model_option_gets_a_line_with_a_format_or_an_obstacle():
    for option in chain(*(FUNCTION | COMPUTATION | EMBEDDING).values()):
        line = describe_formats(small_config(option))
        assert ("exports to hf" in line) != ("In the way of hf's nearest architecture" in line)


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"+exp={path.stem}" for path in sorted((ROOT / "conf/exp").glob("*.yaml"))),
        *(f"+exp=tiny moe={name}" for name in ("mixtral", "deepseek")),
        *(f"model={path.stem}" for path in sorted((ROOT / "conf/model").glob("*_*.yaml")) if "tiny" not in path.stem),
    ],
)
def test_whatever_ships_for_a_release_exports_to_transformers(arguments, call):
    line = describe_formats(composed(call, arguments.split()))
    assert line.startswith(
        "Formats hf, which only shardwright runs" if "retro" in arguments else "Formats exports to hf"
    )


def test_a_run_names_its_formats_before_its_first_step(train):
    assert "Formats exports to hf (llama), gguf" in train("run", "train.steps=1").out


@pytest.mark.parametrize("truncate", [True, False])
def test_yarn_may_have_equal_limits_as_in_kimi_k2(truncate, tokenizer, tmp_path):
    rope = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "truncate": truncate}
    folder = save_model("deepseek_v3", tmp_path, tokenizer, rope_parameters=rope)
    assert difference(our_logits(folder), their_logits(folder)) < 1e-4
