"""The descriptions of the config keys, in docs/reference.md and in `--help KEY`."""

import pytest

from shardwright.conf.parse import defaults, flatten
from shardwright.conf.schema import Config
from shardwright.launch import command, reference
from tests.support import ROOT, python


def test_every_key_has_a_description():
    keys = reference.all_keys()
    parts = {"model.options.kv_lora_rank", "optim.options.ns_steps", "recipe_options.drop_long"}
    assert {key.name for key in keys} >= {*flatten(defaults(Config)), *parts, "stages.N.steps", "optim.groups.N.freeze"}
    assert [key.name for key in keys if not key.meaning] == []


def test_the_page_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "run `make reference`"


def test_help_prints_one_key_and_imports_no_torch(tmp_path):
    result = python("-X", "importtime", ROOT / "train.py", "--help", "optim.lr", cwd=tmp_path)
    entry = "optim.lr\n    The peak learning rate.\n    Values: a number (at least 0)\n    Default: 0.0003\n"
    assert (result.code, result.out) == (0, entry)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.err.splitlines()}


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("eval", ["eval", "eval.every", "eval.tasks"]),
        ("stages.2.steps", ["stages.N.steps"]),
        ("+optim.options.momentum", ["optim.options.momentum"]),
    ],
)
def test_help_prints_a_section_an_entry_of_a_list_or_an_option(call, word, names):
    printed = call(command.main, "+exp=tiny", "--help", word).out
    assert [entry.partition("\n")[0] for entry in printed.split("\n\n")] == names


@pytest.mark.parametrize(
    ("word", "hint"),
    [("optim.lrr", "are optim.lr"), ("train.lr", "are optim.lr"), ("fsdp", "parallel.shard"), ("xyzzy", "lists them")],
)
def test_help_names_the_nearest_keys_to_an_unknown_one(call, word, hint):
    result = call(command.main, "--help", word)
    assert result.code == 1
    assert f"there is no key {word}; " in result.err
    assert hint in result.err
