"""Imports run one way, and no code outside a recipe or a parameter decides by its name."""

import re

import pytest

from tests.support import ROOT

ORDER = [
    *("tools", "verify", "plan", "launch", "recipes", "prune", "loggers", "report", "inference", "convert"),
    *("training", "stored", "optim", "models", "parallel", "data", "kernels", "conf", "store"),
]
# `data` reads stored files too, so the migrations of its formats rank with it.
DATA_MIGRATIONS = ("stored.migrations.corpora", "stored.migrations.databases")


def rank_of(module):
    """Return a module's place in the order. Those at the top of shardwright/ have none."""
    package = "data" if module in DATA_MIGRATIONS else module.partition(".")[0]
    return ORDER.index(package) if package in ORDER else None


def test_a_package_imports_only_those_below_it():
    assert {path.parent.name for path in ROOT.glob("shardwright/*/__init__.py")} == set(ORDER)
    upward = []
    for package in ORDER:
        for path in (ROOT / "shardwright" / package).rglob("*.py"):
            module = ".".join(path.relative_to(ROOT / "shardwright").with_suffix("").parts)
            pattern = r"^\s*(?:from|import) shardwright(?:\.| import )([\w.]+)"
            for imported in re.findall(pattern, path.read_text(), re.MULTILINE):
                if rank_of(imported) is not None and rank_of(imported) < rank_of(module):
                    upward.append(f"{module} imports {imported}")
    assert upward == []


@pytest.mark.parametrize("pattern", [r"\bvars\(", r"recipe (==|!=|in|not in) [\"(]", r"piece\.name\.(starts|ends)with"])
def test_the_source_does_without(pattern):
    files = [path for package in ORDER for path in (ROOT / "shardwright" / package).rglob("*.py")]
    assert len(files) > 200
    assert [path.name for path in files if re.search(pattern, path.read_text())] == []
