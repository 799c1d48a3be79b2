import json

import pytest
import tokenizers

from tests.recipes.support import CHATML


@pytest.fixture(scope="session")
def chat_tokenizer(tokenizer, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("chat"), tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
