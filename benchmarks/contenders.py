"""One training step of the same Llama in each trainer. Each context yields a function that does a step."""

import io
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import torch

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.training.start import Start

LAYERS, HIDDEN, MLP, HEADS, BATCH, SEQUENCE, LR = 4, 256, 768, 4, 4, 512, 3e-4
Step = Callable[[], object]


def our_config(vocab_size: int, folder: str) -> Config:
    model = {
        "num_layers": LAYERS,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": MLP,
        "num_attention_heads": HEADS,
        "vocab_size": vocab_size,
        "normalization": "rmsnorm",
        "activation": "swiglu",
        "position_embedding_type": "rope",
        "bias": False,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "share_embeddings_and_output_weights": False,
    }
    train = {"global_batch_size": BATCH, "micro_batch_size": BATCH, "seq_length": SEQUENCE}
    return parse(Config, {"model": model, "train": train, "optim": {"lr": LR}, "run": {"dir": folder}})


@contextmanager
def _one_rank() -> Iterator[Any]:
    from shardwright.parallel.world import join

    os.environ["RANK"] = "0"
    with (
        tempfile.TemporaryDirectory() as folder,
        join(ParallelConfig(data=1), f"file://{folder}/store") as world,
    ):
        yield world


@contextmanager
def shardwright(start: Start) -> Iterator[Step]:
    """The body of `train.py`'s loop: loader, forward, backward, clipping, optimizer, metrics and progress."""
    from shardwright.progress import Progress
    from shardwright.recipes.pretrain import build
    from shardwright.training.loop import Loop
    from shardwright.training.run_folder import RunFolder

    with _one_rank() as world, RunFolder(start.folder).claimed(start), redirect_stdout(io.StringIO()):
        yield partial(Loop(build(world, start), start).advance, Progress(start.last_step))


def _bare_loop(model: torch.nn.Module, loss_of: Callable[..., torch.Tensor], start: Start) -> Step:
    """The peers get no loader, gradient buffers or logging, and the same fused optimizer."""
    adam = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def step() -> None:
        windows = torch.randint(start.config.model.vocab_size, (BATCH, SEQUENCE + 1))
        loss_of(windows[:, :-1].contiguous(), windows[:, 1:].contiguous()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()

    return step


@contextmanager
def transformers(start: Start, compiled: bool) -> Iterator[Step]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=start.config.model.vocab_size,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        use_cache=False,
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config)
    if compiled:
        model.compile()
    yield _bare_loop(model, lambda tokens, labels: model(tokens, labels=labels, shift_labels=labels).loss, start)


@contextmanager
def stock_megatron(start: Start) -> Iterator[Step]:
    """`GPTModel` with the layers that megatron-core has without Transformer Engine."""
    warnings.simplefilter("ignore")
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import TransformerConfig

    CudaRNGStatesTracker.fork = lambda *_: nullcontext()  # it switches CUDA generators, and there is no dropout
    torch.cuda.current_device = lambda: "cpu"
    with _one_rank():
        config = TransformerConfig(
            num_layers=LAYERS,
            hidden_size=HIDDEN,
            ffn_hidden_size=MLP,
            num_attention_heads=HEADS,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            hidden_dropout=0,
            attention_dropout=0,
            use_cpu_initialization=True,
        )
        spec = get_gpt_layer_local_spec(normalization="RMSNorm")
        model = GPTModel(config, spec, start.config.model.vocab_size, SEQUENCE, position_embedding_type="rope")
        positions = torch.arange(SEQUENCE).expand(BATCH, -1)
        future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1)
        yield _bare_loop(model, lambda tokens, labels: model(tokens, positions, future, labels=labels).mean(), start)


CONTENDERS = {
    "shardwright": shardwright,
    "megatron-core GPTModel": stock_megatron,
    "transformers": partial(transformers, compiled=False),
    "transformers, compiled": partial(transformers, compiled=True),
}
