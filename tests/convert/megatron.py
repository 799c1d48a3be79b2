"""The oracle for Megatron-LM's checkpoints: megatron-core's own `GPTModel`, on real ranks, with its own saving."""

import sys
import warnings
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from queue import Queue

import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardwright.conf.schema import ParallelConfig
from shardwright.launch.local import run_ranks

TOKENS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
# As Megatron-LM stores its flags.
GPT = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "kv_channels": 8,
    "group_query_attention": False,
    "num_query_groups": 1,
    "padded_vocab_size": 512,
    "max_position_embeddings": 24,
    "seq_length": 24,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "swiglu": False,
    "add_bias_linear": True,
    "add_qkv_bias": True,
    "qk_layernorm": False,
    "bias_gelu_fusion": False,
    "window_size": None,
    "untie_embeddings_and_output_weights": False,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "num_experts": None,
    "moe_layer_freq": 1,
    "moe_ffn_hidden_size": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_enable_expert_bias": False,
    "moe_router_topk_scaling_factor": None,
}
LLAMA = GPT | {
    "group_query_attention": True,
    "num_query_groups": 2,
    "position_embedding_type": "rope",
    "rotary_base": 500,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-3,
    "swiglu": True,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "untie_embeddings_and_output_weights": True,
}
MODELS = {
    "gpt": GPT,
    "fused gpt": GPT | {"bias_gelu_fusion": True},
    "llama": LLAMA,
    "mistral": LLAMA | {"window_size": (6, 0)},
    "qwen": LLAMA | {"add_qkv_bias": True, "qk_layernorm": True, "rotary_percent": 0.5, "use_rope_scaling": True},
    "mixtral": LLAMA | {"num_experts": 4, "moe_ffn_hidden_size": 48},
    "alternating": LLAMA | {"num_experts": 4, "moe_layer_freq": 2, "moe_router_pre_softmax": True},
    "sparse": LLAMA
    | {
        "num_experts": 4,
        "moe_layer_freq": [0, 1, 1, 1],
        "moe_ffn_hidden_size": 12,
        "moe_shared_expert_intermediate_size": 24,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": 2.5,
    },
}
_SAME_IN_THE_CONFIG = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "normalization"),
    *(
        "add_bias_linear",
        "add_qkv_bias",
        "qk_layernorm",
        "window_size",
        *(name for name in GPT if name.startswith("moe_")),
    ),
)


def _on_a_cpu(layout):
    from megatron.core import parallel_state as state
    from megatron.core.dist_checkpointing.strategies import torch as saving  # noqa: F401
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    warnings.simplefilter("ignore")
    CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    vars(moe_utils).setdefault("te_general_gemm", None)
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    if writer := sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async"):  # of 0.16
        writer._process_memory = lambda: 0  # for a log line; without psutil, its processes would hang
        writer._get_write_results_queue = Queue  # which saves each rank a new interpreter
    RotaryEmbedding._get_cached_emb = lambda self, *args: self._get_emb_and_scale(*args[:2])  # 0.21 caches by GPU
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.compiler.set_stance("force_eager")
    dist.barrier()  # 0.21 closes the groups next, and a slower rank may still be connecting to the last one
    state.destroy_model_parallel()  # theirs splits an expert over the tensor ranks, and ours does not
    state.initialize_model_parallel(layout.tensor, layout.pipeline, expert_model_parallel_size=layout.expert)


def _stage(args):
    from megatron.core import parallel_state as state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        **{name: getattr(args, name) for name in _SAME_IN_THE_CONFIG if hasattr(args, name)},
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        layernorm_epsilon=args.norm_epsilon,
        gated_linear_unit=args.swiglu,
        activation_func=F.silu if args.swiglu else F.gelu,
        bias_activation_fusion=args.bias_gelu_fusion,
        num_moe_experts=args.num_experts,
        tensor_model_parallel_size=state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=state.get_pipeline_model_parallel_world_size(),
        expert_model_parallel_size=state.get_expert_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        moe_token_dispatcher_type="allgather",
    )
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=state.is_pipeline_first_stage(),
        post_process=state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
    ).eval()


@torch.no_grad()
def _logits(stage):
    from megatron.core import parallel_state as state

    batch, length = TOKENS.shape
    if not stage.pre_process:
        dist.recv(hidden := torch.empty(length, batch, 32), state.get_pipeline_model_parallel_prev_rank())
        stage.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = stage(TOKENS, torch.arange(length).expand(batch, -1), future)
    return output if stage.post_process else dist.send(output, state.get_pipeline_model_parallel_next_rank())


@torch.no_grad()
def _draw(stage):
    """Copies of a tensor get the same values, and the parts of a split one get others."""
    from megatron.core import parallel_state as state

    biases = [(name, buffer) for name, buffer in stage.named_buffers() if name.endswith("expert_bias")]
    for name, tensor in [*stage.named_parameters(), *biases]:
        is_split = getattr(tensor, "tensor_model_parallel", False) or ".experts." in name
        is_table = tensor is stage.shared_embedding_or_output_weight() and stage.share_embeddings_and_output_weights
        seed = [0, 0] if is_table else [sum(name.encode()), state.get_pipeline_model_parallel_rank()]
        seed += [is_split * state.get_tensor_model_parallel_rank()]
        seed += [(".experts." in name) * state.get_expert_model_parallel_rank()]
        tensor.normal_("norm.weight" in name, 0.2, generator=torch.Generator().manual_seed(hash(tuple(seed))))


def _save(world, layout, folder, names):
    from megatron.core import dist_checkpointing
    from megatron.core import parallel_state as state

    _on_a_cpu(layout)
    sizes = {
        "tensor_model_parallel_size": state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": state.get_pipeline_model_parallel_world_size(),
        "expert_model_parallel_size": state.get_expert_model_parallel_world_size(),
    }
    rank = f"mp_rank_{state.get_tensor_model_parallel_rank():02}"
    rank += f"_{state.get_pipeline_model_parallel_rank():03}" * (sizes["pipeline_model_parallel_size"] > 1)
    rank += f"_{state.get_expert_model_parallel_rank():03}" * (sizes["expert_model_parallel_size"] > 1)
    logits = {}
    for name in names:
        args = Namespace(**MODELS[name], **sizes, params_dtype=torch.float32, save=Path(folder))
        _draw(stage := _stage(args))
        common = {"args": args, "checkpoint_version": 3.0, "iteration": 7}
        for kind in ("torch_dist", "torch"):
            (folder / name / kind / "iter_0000007").mkdir(parents=True, exist_ok=True)
            (folder / name / kind / "latest_checkpointed_iteration.txt").write_text("7")
        dist.barrier()
        dist_checkpointing.save(
            common | {"model": stage.sharded_state_dict()}, str(folder / name / "torch_dist/iter_0000007")
        )
        (own := folder / name / "torch/iter_0000007" / rank).mkdir()
        torch.save(common | {"model": stage.state_dict_for_save_checkpoint()}, own / "model_optim_rng.pt")
        logits[name] = _logits(stage)
    return logits


def _load(world, layout, folders):
    from megatron.core import dist_checkpointing

    _on_a_cpu(layout)
    logits = []
    for folder in folders:
        args = dist_checkpointing.load_common_state_dict(str(folder))["args"]
        stage = _stage(Namespace(**GPT | vars(args)))
        stage.load_state_dict(dist_checkpointing.load({"model": stage.sharded_state_dict()}, str(folder))["model"])
        logits.append(_logits(stage))
    return logits


def save_models(folder, names, **layout):
    """As NAME/torch_dist and NAME/torch in `folder`. Returns their logits."""
    return run_ranks(layout := ParallelConfig(**layout), _save, layout, folder, names)[-1]


def loaded_logits(folders, **layout):
    return run_ranks(layout := ParallelConfig(**layout), _load, layout, folders)[-1]
