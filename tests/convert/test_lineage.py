"""What a published model keeps through training, into its releases."""

import json
import re
import shutil
import textwrap
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
import yaml

from shardwright.convert import hub
from shardwright.convert.source import open_model
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.tools import average, batch, evaluate
from shardwright.training.run_folder import RunFolder
from tests.convert.families import save_model
from tests.data.support import with_start_token
from tests.support import SMALL_RUN, column, make_documents

TEMPLATE = "{% for message in messages %}{{ message.content }}<|eot|>{% endfor %}"
SHORT = ["model.hidden_size=32", "model.ffn_hidden_size=64", "model.vocab_size=303", "train.steps=2"]


@pytest.fixture
def published(call, tokenizer):
    """A Llama for 8,192 tokens, whose tokenizer has a start token, a second stop token and one for padding."""
    backend = tokenizers.Tokenizer.from_file(f"{with_start_token(tokenizer, 'own')}/tokenizer.json")
    backend.add_special_tokens(["<|eot|>", "<pad>"])
    names = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names).save_pretrained(
        "own"
    )
    ids = {"bos_token_id": 300, "eos_token_id": [0, 301], "pad_token_id": 302}
    sizes = {"vocab_size": 303, "max_position_embeddings": 8192}
    return save_model("tied llama", Path("small-llama"), "own", hidden_act="silu", **sizes, **ids)


def test_a_continued_model_is_released_as_it_was_published(published, train, convert, call, text):
    train("first", *SHORT, f"init_from={published}")
    published.rename("gone")
    convert("first", "weights", "shardwright")
    train("run", *SHORT, "init_from=weights", "train.stop_at=1")
    train("run", *SHORT, "init_from=weights")
    assert "context of 8,192" in convert("run", "hf", "hf")

    ours, theirs = (transformers.AutoTokenizer.from_pretrained(name) for name in ("hf", "gone"))
    chat = [{"role": "user", "content": "shard"}]
    assert ours("shard").input_ids == theirs("shard").input_ids
    assert ours("shard").input_ids[0] == 300
    assert (ours.apply_chat_template(chat, tokenize=False), ours.pad_token_id) == ("shard<|eot|>", 302)
    assert transformers.GenerationConfig.from_pretrained("hf").eos_token_id == [0, 301]
    assert transformers.AutoConfig.from_pretrained("hf").max_position_embeddings == 8192
    card = Path("hf/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "small-llama"
    assert f"| 0 |  | {column('first', 'val_loss')[-1]:.4f} |" in card

    assert "Only --to hf" not in convert("run", "run.gguf", "gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader("run.gguf").fields.items()}
    found = [fields[f"tokenizer.ggml.{key}"] for key in ("add_bos_token", "eos_token_id", "eot_token_id")]
    assert (*found, fields["tokenizer.ggml.padding_token_id"]) == (True, 0, 301, 302)
    assert (fields["tokenizer.chat_template"], fields["llama.context_length"]) == (TEMPLATE, 8192)


def test_documents_begin_with_the_start_token_in_training_and_evaluation(published, train, call, text):
    train("run", *SHORT, f"init_from={published}", "train.seq_length=256")
    for line in call(batch.main, "run", "--step=1", "--json").out.splitlines():
        sample = json.loads(line)["text"]
        assert not re.search(r"<\|endoftext\|>(?!<s>|$)", sample)
        assert "<|endoftext|><s>" in sample
    scores, theirs = json.loads(call(evaluate.main, "run", "--data", text, "--json").out), open_model("run").tokenizer
    assert scores["tokens"] == sum(len(theirs.encode_prompt(document)) + 1 for document in make_documents(60))
    size = sum(len(document.encode()) for document in make_documents(60))
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] * scores["tokens"] / 0.6931472 / size, rel=1e-6)


def test_a_published_mixture_goes_on_with_its_balancing_loss(call, tokenizer, train):
    """With routers of zeros, each library's loss is that of even experts."""
    folder = save_model("mixtral", Path("mixtral"), tokenizer, router_aux_loss_coef=0.02)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if name.endswith("gate.weight"):
            parameter.data.zero_()
    model.save_pretrained(folder)
    tokens = torch.arange(16)[None]
    wanted = 0.02 * model(tokens, output_router_logits=True).aux_loss.item()
    train("run", *SHORT, "model.vocab_size=301", f"init_from={folder}")
    weight = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["moe_aux_loss_coeff"]
    assert weight * sum(column("run", f"moe_aux_loss/{layer}")[0] for layer in (0, 1)) == pytest.approx(
        wanted, rel=1e-4
    )


def card_values(folder):
    blocks = re.findall(r"(?:^    .*\n)+", Path(folder, "README.md").read_text(), re.MULTILINE)
    return yaml.safe_load("".join(map(textwrap.dedent, blocks)))


def test_a_card_gives_every_stage_every_source_and_the_lineage(published, train, convert, call, text):
    for seed, name in enumerate(("code", "books"), 1):
        Path(f"{name}.txt").write_text("\n<|endoftext|>\n".join(make_documents(30, seed)))
    stages = "stages=[{steps:2},{steps:1,data:{path:code.txt},train:{global_batch_size:4},optim:{lr:0.5}},{steps:9}]"
    settings = [setting for setting in SMALL_RUN if not setting.startswith(("model.", "train.steps"))]
    train("base", stages, f"init_from={published}", "train.stop_at=3", settings=settings)
    convert("base", "base.hf", "hf", "--no-verify")
    card = card_values("base.hf")
    assert card["training"] == ["text.jsonl", "code.txt"]
    assert [
        (s["steps"], s["data"]["path"], s["train"]["global_batch_size"], s["optim"]["lr"]) for s in card["stages"]
    ] == [
        (2, ["text.jsonl"], 8, 0.01),
        (1, ["code.txt"], 4, 0.5),
    ]
    assert "lr" not in card["optim"] and "global_batch_size" not in card["train"]

    base = {"name": "base", "recipe": "pretrain", "steps": 3, "tokens": 20 * 16, "data": ["text.jsonl", "code.txt"]}
    base["started_from"] = {"name": "small-llama"}
    train("next", "init_from=base", "data.path=books.txt", "train.steps=2", "train.stop_at=1", settings=settings)
    train("next", "init_from=base", "train.steps=2", "run.allow_changes=true", settings=settings)
    assert call(average.main, "next", "base", "--out", "soup").code == 0
    shutil.rmtree("base")
    convert("next", "next.hf", "hf", "--no-verify")
    assert card_values("next.hf")["started_from"] == base
    assert card_values("next.hf")["training"] == ["text.jsonl", "books.txt"]
    convert("soup", "soup.hf", "hf", "--no-verify")
    first, second = card_values("soup.hf")["average_of"]
    assert (first["name"], first["started_from"], second) == ("next", base, base)
    assert str(Path.cwd()) not in Path("soup.hf/README.md").read_text()


def test_an_average_keeps_the_chat_template_in_any_order_and_says_whose(published, call, convert):
    shutil.copytree(published, "plain")
    Path("plain/chat_template.jinja").unlink()
    for number, sources in enumerate([(published, "plain"), ("plain", published)]):
        told = call(average.main, *sources, "--out", f"soup{number}").out
        assert f"template and stop tokens of {published.absolute()}\n" in told
        convert(f"soup{number}", f"hf{number}", "hf", "--no-verify")
        assert Path(f"hf{number}/chat_template.jinja").read_text() == TEMPLATE
    assert "template" not in call(average.main, published, published, "--out", "same").out


def test_a_run_keeps_to_the_revision_that_a_name_had_at_its_first_start(published, train, convert, monkeypatch):
    snapshots, main = Path("cache/models--owner--model/snapshots").absolute(), ["first"]
    shutil.copytree(published, snapshots / "first")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: snapshots / (revision or main[0])
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: str(snapshots / main[0] / file))
    monkeypatch.setattr(hub, "download_settings", hub.download_settings.__wrapped__)  # as in a new process
    monkeypatch.setattr("shardwright.convert.find.download", hub.download.__wrapped__)
    command = [*SHORT, "init_from=owner/model", "data.tokenizer=owner/model"]
    train("run", *command, "train.stop_at=1")
    shutil.copytree("run", "unsaved", ignore=shutil.ignore_patterns("checkpoints"))
    Path("unsaved/status.json").unlink()
    RunFolder(Path("unsaved")).set_status("stopped", 0)  # as if it was preempted before its first save

    train_tokenizer(make_documents(9, 3), 290).save(shutil.copytree(published, snapshots / "second"))
    main[0] = "second"
    train("run", *command)
    train("unsaved", *command[:-1])
    assert column("unsaved") == column("run")
    convert("run", "hf", "hf", "--no-verify")
    assert card_values("hf")["started_from"] == {"name": "owner/model", "revision": "first"}
