"""A key acts alike on the command line and in a file, and `--cfg job` prints what a run would use."""

from functools import partial
from pathlib import Path

import pytest
import yaml

from shardwright.launch import command
from shardwright.plan.search import fixed_keys

YARN = {
    "rotary_base": 500000,
    "rotary_scaling_type": "yarn",
    "rotary_scaling_factor": 4,
    "rotary_original_max_positions": 32,
}
MINE = "--config-dir", "mine", "+exp=mine"


def write(name, values):
    path = Path(f"mine/{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("# @package _global_\n" * name.startswith("exp/") + yaml.safe_dump(values))


def test_a_file_extends_a_models_context_as_the_command_line_does(trained, planned):
    trained("base")
    typed = planned("run", "init_from=base", *(f"model.{key}={value}" for key, value in YARN.items())).config.model
    assert (typed.rotary_base, typed.rotary_scaling_factor) == (500000, 4)
    write("exp/mine", {"init_from": "base", "model": YARN})
    assert planned("run", *MINE).config.model == typed
    assert planned("run", "+exp=mine", "hydra.searchpath=[file://mine]").config.model == typed
    write("exp/long", {"model": YARN})
    write("exp/mine", {"defaults": ["long", "_self_"], "init_from": "base"})
    assert planned("run", *MINE).config.model == typed
    write("exp/mine", {"init_from": "base", "model": {"num_attention_heads": 8}})
    assert "model.num_attention_heads is 4 there" in planned("run", *MINE)


def test_a_file_may_have_the_vocabulary_that_megatron_has_padded(trained, planned, tokenizer):
    trained("base", "model.vocab_size=384", f"data.tokenizer={tokenizer}", "train.steps=1")
    write("exp/mine", {"init_from": "base", "model": {"vocab_size": 300}})
    assert planned("run", *MINE, settings=[]).config.model.vocab_size == 384
    assert "model.vocab_size is 384 there" in planned("run", *MINE, "model.vocab_size=400", settings=[])


def test_the_planner_keeps_a_users_layout_and_searches_that_of_a_shipped_experiment(call):
    def fixed(*arguments):
        found = []
        call(partial(command.run_with_config, lambda *both: found.append(both), needs_data=False), *arguments)
        ((config, given),) = found
        return config.run.name, fixed_keys(config, given)

    write("exp/mine", {"defaults": ["llama_70b", "_self_"], "parallel": {"tensor": 8}, "optim": {"lr": 0.1}})
    assert fixed(*MINE) == ("mine", ["parallel.tensor"])
    assert fixed("+exp=llama_70b") == ("llama_70b", [])


def test_a_files_steps_are_refused_beside_its_stages_and_yield_to_the_command_line(call):
    write("exp/mine", {"train": {"steps": 9}, "stages": [{"steps": 2}]})
    assert "train.steps has no effect here" in call(command.main, *MINE, "--cfg", "job").err
    write("exp/mine", {"train": {"steps": 9}})
    assert call(command.main, *MINE, "train.tokens=2048", "--cfg=job", "-p", "train.steps").out == "2\n"


def test_cfg_job_prints_the_model_that_the_run_would_have(trained, call):
    trained("base")
    shown = yaml.safe_load(call(command.main, "+exp=tiny", "init_from=base", "--cfg", "job", "--resolve").out)
    assert (shown["model"]["num_layers"], shown["model"]["hidden_size"], shown["train"]["steps"]) == (2, 32, 1500)
    assert yaml.safe_load(call(command.main, "+exp=llama_8b", "-c", "job").out)["data"]["path"] == "???"
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["model.attention=mamba2"], "mamba2"), (["-m", "seed=1,2"], "shows one run"), (["-p", "modle"], "no key modle")],
)
def test_cfg_job_gives_the_error_that_the_run_would(call, arguments, message):
    result = call(command.main, "+exp=tiny", *arguments, "--cfg", "job")
    assert (result.code, result.out) == (1, "")
    assert message in result.err
