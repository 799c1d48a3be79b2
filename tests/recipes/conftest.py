import json
import shutil
import sys
from pathlib import Path

import pytest
import tokenizers

from shardwright.registry import FAMILIES, PARTS, RECIPES
from tests.recipes.support import CHATML, make_records, write_records
from tests.support import ROOT


@pytest.fixture(scope="session")
def chat_tokenizer(tokenizer, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("chat"), tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", make_records(60))


@pytest.fixture
def forget(monkeypatch, tmp_path):
    """The examples lie in the working folder. Calling this makes the process one that has imported no plugin."""
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    for plugin in ("parts.py", "hooks.py"):
        shutil.copy(Path(__file__).with_name(plugin), tmp_path / plugin)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = [(registry, set(registry)) for registry in (*PARTS, RECIPES, FAMILIES)]

    def forget():
        for registry, names in own:
            for name in set(registry) - names:
                del registry._entries[name]
        for name, module in list(sys.modules.items()):
            if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
                del sys.modules[name]

    yield forget
    forget()
