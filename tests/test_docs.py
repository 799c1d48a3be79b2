"""The manual's links, keys and Python."""

import importlib
import re

import pytest

from shardwright.conf.parse import defaults, flatten
from shardwright.conf.schema import Config
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text, keys = page.read_text(), flatten(defaults(Config))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    assert set(re.findall(rf"[ `']((?:{sections})\.[a-z_0-9]+)=", text)) <= keys.keys()


@pytest.mark.parametrize(
    ("term", "setting"),
    [
        ("GQA", "model.num_query_groups="),
        ("FSDP", "parallel.shard=full"),
        ("MLA", "model.attention=mla"),
        ("activation checkpointing", "model.activations_checkpoint_granularity=full"),
    ],
)
def test_a_search_for_a_term_finds_its_setting(term, setting):
    sections = [section for page in ROOT.glob("docs/*.md") for section in page.read_text().split("\n## ")]
    assert any(term in section and setting in section for section in sections)


def test_the_public_names_exist_and_their_example_runs(trained):
    text = (ROOT / "docs/python.md").read_text()
    rows = re.findall(r"^\| `(shardwright\.\S+)` \| (.*?) \|", text, re.MULTILINE)
    assert rows
    for module, names in rows:
        assert set(re.findall(r"\w+", names)) <= vars(importlib.import_module(module)).keys()
    trained("runs/tiny")
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], example := {})
    assert example["logits"].shape == (len(example["tokens"]), 1, 300)
    assert len(example["losses"]) == 6
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[1:]), example)
    assert (example["hidden"].shape, example["logits"].shape) == ((16, 2, 64), (3, 1000))
