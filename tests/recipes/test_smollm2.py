"""Fine-tuning and pruning a published chat model."""

import pydoc_data.topics
import shutil
from pathlib import Path

import pytest
import torch

from shardwright.launch import command
from shardwright.tools import convert
from tests.convert.families import reload
from tests.convert.test_runtimes import llama
from tests.recipes.support import (
    assert_step_matches,
    conversation,
    make_records,
    messages_of,
    micro_batches_of,
    planned,
    reference_step,
    write_records,
)
from tests.support import column

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example_of(tokenizer, messages):
    """Its template has no `generation` tag, so an answer is what lies between a prompt's tokens and the next end."""

    def ids(count, **options):
        return tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    whole = ids(len(messages))[:-1]
    counted = [0] * len(whole)
    for number in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        first = len(ids(number, add_generation_prompt=True))
        stop = whole.index(tokenizer.eos_token_id, first) + 1
        counted[first:stop] = [1] * (stop - first)
    return whole, counted


@pytest.mark.slow
def test_a_step_gives_the_loss_and_gradients_of_transformers_on_each_kind_of_layout(call, monkeypatch):
    from transformers import AutoTokenizer

    records, tokenizer = make_records(8), AutoTokenizer.from_pretrained(NAME)
    settings = [f"init_from={NAME}", f"data.path={write_records('chats.jsonl', records)}", "data.val_fraction=0"]
    settings += ["train.seq_length=108", "train.global_batch_size=2", "train.micro_batch_size=1"]
    micro_batches = micro_batches_of(planned(call, monkeypatch, *settings))
    assert sum(map(len, micro_batches)) > 2
    examples = [[example_of(tokenizer, messages_of(records[n])) for n in numbers] for numbers in micro_batches]
    reference = reload(NAME, torch.float64).requires_grad_()  # in fp32, its own rounding is above our tolerance
    reference.get_input_embeddings().padding_idx = None  # or it drops the gradient of <|im_end|> as an input
    loss = reference_step(reference, "reference", examples)
    differences = {}
    for layout in ("data=2", "tensor=3 sequence=true", "pipeline=2 virtual_pipeline=3", "context=3"):
        start = planned(call, monkeypatch, *settings, *(f"parallel.{setting}" for setting in layout.split()))
        differences[layout] = assert_step_matches(start, "reference", loss)
    print(differences)
    shutil.rmtree("reference")


@pytest.mark.runtimes
def test_its_export_chats_in_transformers_and_llama_cpp(call):
    from transformers import AutoTokenizer

    question, answer = "Who keeps the lighthouse?", "Marisol Okonkwo, since 1987."
    write_records("chats.jsonl", [conversation(question, answer)])
    settings = ["train.seq_length=64", "train.global_batch_size=1", "train.steps=6", "optim.lr=2e-4", "optim=constant"]
    data = ["data.path=chats.jsonl", "data.val_fraction=0"]
    assert call(command.main, "recipe=finetune", f"init_from={NAME}", "run.dir=run", *data, *settings).code == 0
    assert call(convert.main, "run", "hf", "--to=hf", "--no-verify").code == 0
    assert call(convert.main, "run", "chat.gguf", "--to=gguf").code == 0

    tokenizer, messages = AutoTokenizer.from_pretrained("hf"), conversation(question)["messages"]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    ids = reload("hf").generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(ids) == answer + "<|im_end|>"
    chat = ["-m", "chat.gguf", "--jinja", "-cnv", "-st", "-p", question, "-n", 30, "--temp", 0, "-t", 1, "-c", 256]
    # It prints from a thread that it does not wait for, so a busy machine may lose the end.
    assert any(f"{answer} [end of text]" in llama("llama-completion", *chat)[0] for _ in range(5))


@pytest.mark.slow
def test_pruned_by_a_third_it_still_knows_english_and_runs_in_transformers(call):
    text = Path(pydoc_data.topics.__file__)
    settings = ["recipe=prune", f"init_from={NAME}", "model.num_layers=26", "model.ffn_hidden_size=832"]
    settings += [f"data.path={text}", "data.val_tokens=512", "+recipe_options.calibration_samples=4", "run.dir=run"]
    settings += ["train.steps=2", "train.seq_length=128", "train.global_batch_size=1", "optim.lr=1e-4"]
    assert call(command.main, *settings).code == 0
    assert column("run", "val_loss")[-1] < 6  # Guessing gives 10.8.
    result = call(convert.main, "run", "release", "--to=hf")
    assert "logits differ by" in result.out, result.err
    assert reload("release").num_parameters() < 134_515_008 * 2 / 3
    for folder in ("run", "release"):
        shutil.rmtree(folder)
