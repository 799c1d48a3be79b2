"""A config's model and step in other trainers, with their own settings for speed.

Each function builds one rank, and returns what does a step on random tokens. A peer has no loader and no logging.
"""

import itertools
import sys
import tempfile
from collections.abc import Callable
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

from shardwright.conf.schema import Config, round_up

StepFunction = Callable[[], object]


def olmo_core(config: Config, backend: str) -> StepFunction:
    """Build OLMo-core's step. On a GPU it has FSDP with bf16 weights and fp32 reductions, as its own scripts have."""
    sys.modules["cached_path"] = sys.modules["cached_path.schemes"] = MagicMock()  # It is only for cloud storage.
    from olmo_core.config import DType
    from olmo_core.distributed.parallel import DataParallelType
    from olmo_core.float8 import AOFloat8LinearConfig, Float8Config
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig
    from olmo_core.optim import AdamWConfig
    from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig

    ours = config.model
    train = config.train
    ranks = config.parallel.world_size
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sharding = None
    if device.type == "cuda":
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks)
        sharding = TransformerDataParallelConfig(DataParallelType.fsdp, DType.bfloat16, DType.float32)
    is_reordered = ours.transformer_block_type == "reordered_norm"
    model = TransformerConfig.llama_like(
        d_model=ours.hidden_size,
        vocab_size=round_up(ours.vocab_size, ours.make_vocab_size_divisible_by),
        n_layers=ours.num_layers,
        n_heads=ours.num_attention_heads,
        n_kv_heads=ours.query_groups,
        qk_norm=ours.qk_layernorm,
        feed_forward=FeedForwardConfig(hidden_size=ours.ffn_hidden_size, bias=False),
        block_name=TransformerBlockType.reordered_norm if is_reordered else TransformerBlockType.default,
    )
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=train.micro_batch_size * train.seq_length,
        max_sequence_length=train.seq_length,
        compile_model=bool(train.compile),
        optim=AdamWConfig(lr=config.optim.lr, fused=True),
        max_grad_norm=config.optim.clip_grad,
        z_loss_multiplier=config.optim.z_loss or None,
        dp_config=sharding,
        float8_config=Float8Config(ao=AOFloat8LinearConfig.recommended()) if train.precision == "fp8" else None,
    ).build(model.build(init_device="meta"), device)
    module._trainer = _Silent()

    def step() -> None:
        tokens = torch.randint(ours.vocab_size, (train.global_batch_size // ranks, train.seq_length))
        module.train_batch({"input_ids": tokens})
        module.optim_step()
        module.zero_grads()

    return step


class _Silent:
    """A stand-in for OLMo-core's `Trainer` that drops the metrics which it is given."""

    def record_metric(self, *_: object, **__: object) -> None:
        pass

    record_ce_loss = record_metric


def torchtitan(config: Config, backend: str) -> StepFunction:
    """Build torchtitan's step for Llama 8B, on the mock only, without activation checkpointing or CUDA graphs."""
    sys.modules["torchao"] = None  # transformers would import a part of it that Triton 3.9 refuses.
    from torchtitan.config import CompileConfig
    from torchtitan.models.llama3.config_registry import llama3_8b

    ours = config.model
    train = config.train
    theirs = llama3_8b()
    model = theirs.model_spec.model
    assert (backend, ours.hidden_size, ours.vocab_size) == ("fake", model.dim, model.vocab_size)
    del model.layers[ours.num_layers :]
    theirs.comm.mode = "fake_backend"
    theirs.dump_folder = tempfile.mkdtemp()
    theirs.parallelism.spmd_backend = "partial_dtensor"
    theirs.compile = CompileConfig(enable=True)
    theirs.activation_checkpoint = None
    theirs.metrics.enable_tensorboard = theirs.profiler.enable_profiling = False
    theirs.training.disable_cuda_graphs = True
    theirs.training.seq_len = train.seq_length
    theirs.training.local_batch_size = train.micro_batch_size
    theirs.training.global_batch_size = train.global_batch_size
    type(theirs.tokenizer).build = type(theirs.dataloader).build = MagicMock()  # These two would download.
    type(theirs).to_dict = lambda _: {}
    trainer = theirs.build()
    trainer.metrics_processor.should_log = lambda step: False

    tokens = torch.randint(ours.vocab_size, (train.micro_batch_size, train.seq_length))
    positions = torch.arange(train.seq_length).repeat(train.micro_batch_size, 1)
    batches = (({"input": tokens, "positions": positions}, tokens) for _ in itertools.count())
    return lambda: trainer.train_step(batches)


PEERS = {"OLMo-core": olmo_core, "torchtitan": torchtitan}
