"""Conversations, a chat model, and fine-tuning's first step in our ranks and in transformers."""

import json
import random
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from shardwright.convert.hf_config import read_config
from shardwright.convert.rearrange import from_family
from shardwright.convert.tensors import LazyTensor
from shardwright.data.loader import Loader
from shardwright.launch import command
from shardwright.launch.build_trainer import build_trainer
from shardwright.launch.local import run_ranks
from shardwright.launch.run import plan_start
from shardwright.registry import RECIPES
from tests.support import make_documents

# `generation` is how transformers is told what an answer is. We find that out without it.
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def make_records(count, seed=0):
    draw, texts = random.Random(seed), iter(make_documents(5 * count, seed))

    def text():
        return next(texts)[: draw.randint(4, 14)].strip()

    kinds = [
        lambda: {"prompt": text(), "completion": text()},
        lambda: conversation(text(), text()),
        lambda: conversation(text(), text(), system="be"),
        lambda: conversation(text()[:3], text()[:4], text()[:2], text()[:5]),
    ]
    return [kinds[number % 4]() for number in range(count)]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def messages_of(record):
    return record.get("messages") or conversation(record["prompt"], record["completion"])["messages"]


def planned(call, monkeypatch, *arguments):
    """The start of the run that this command would train."""
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(command, "launch", lambda config: found.append(plan_start(config, print)))
        result = call(command.main, "recipe=finetune", "run.dir=run", *arguments)
    assert result.code == 0, result.err
    return found[0]


def micro_batches_of(start):
    """Return the numbers of the records in each micro-batch of the first step."""
    samples, train = RECIPES.of(start.config).training_samples(start.blend), start.config.train
    numbers = Loader(train.global_batch_size, train.micro_batch_size, 0).numbers(0).tolist()
    return [[record for number in rows for record in samples.documents(number)] for rows in numbers]


def reference_step(model, folder, micro_batches, extra_loss=None):
    """The mean loss of examples that go through `model` one at a time, and its gradients under our names.

    An example is its ids, and which of them are answers.
    """
    total, outputs = 0, []
    for examples in micro_batches:
        outputs.append([])
        for ids, counted in examples:
            ids, counted = torch.tensor(ids), torch.tensor(counted).bool()
            outputs[-1].append(model(ids[None], **{"output_router_logits": True} if extra_loss else {}))
            total += F.cross_entropy(outputs[-1][-1].logits[0, :-1][counted[1:]], ids[1:][counted[1:]], reduction="sum")
    loss = total / sum(sum(counted[1:]) for examples in micro_batches for _, counted in examples)
    (loss + (extra_loss(outputs) if extra_loss else 0)).backward()
    save_gradients(model, folder)
    return loss.item()


def save_gradients(model, folder):
    """Store a transformers model's gradients under our names, for `assert_step_matches`."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    model.save_pretrained(folder)  # which writes the gradients under the names of a stored model
    family, options, _ = read_config(Path(folder, "config.json"))
    theirs = load_file(Path(folder, "model.safetensors"))
    lazies = {
        name: LazyTensor(tuple(tensor.shape), tensor.dtype, lambda tensor=tensor: tensor)
        for name, tensor in theirs.items()
    }
    gradients = {name: lazy.load().clone() for name, lazy in from_family(lazies, options, family, folder).items()}
    torch.save(gradients, Path(folder, "gradients.pt"))


def _errors_in_rank(world, start, file):
    trainer, train, wanted = build_trainer(world, start), start.config.train, torch.load(file, mmap=True)
    vocab_size = start.dataset.tokenizer.vocab_size
    loader = Loader(train.global_batch_size, train.micro_batch_size, vocab_size, world.data_rank, world.data_size)
    (batch,) = loader.batches(trainer.recipe.training_samples(start.blend), [0])
    loss, squares, elements = trainer.compute_gradients(1, trainer.inputs(batch)).loss, Counter(), Counter()
    for piece in trainer.optimizer.pieces("grad"):
        squares[piece.name] += (piece.values - wanted[piece.name][piece.slices]).square().sum().item()
        elements[piece.name] += piece.values.numel() * (not piece.is_copy)
    return loss, squares, elements


def assert_step_matches(start, folder, loss):
    """To the tolerance of parity. Returns the largest relative differences: of the loss, and of a gradient."""
    file = Path(folder, "gradients.pt").absolute()
    ranks, wanted = run_ranks(start.config.parallel, _errors_in_rank, start, file), torch.load(file, mmap=True)
    norms = {name: gradient.norm().item() for name, gradient in wanted.items()}
    whole = sum(norm**2 for norm in norms.values()) ** 0.5
    errors = {name: sum(squares[name] for _, squares, _ in ranks) ** 0.5 for name in wanted}
    assert sum((elements for *_, elements in ranks), Counter()) == {
        name: tensor.numel() for name, tensor in wanted.items()
    }
    assert [name for name in wanted if not errors[name] < 1e-4 * norms[name] + 1e-6 * whole] == []
    assert abs(ranks[0][0] / loss - 1) < 1e-5
    return abs(ranks[0][0] / loss - 1), max(errors[name] / norms[name] for name in wanted if norms[name] > 1e-4 * whole)
