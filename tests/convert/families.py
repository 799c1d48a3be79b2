"""Tiny models of every family, made and run by transformers, and ours on the same tokens."""

import json
import shutil

import torch

from shardwright.conf.schema import Config, ParallelConfig
from shardwright.convert.load import load_model
from shardwright.convert.source import open_model
from shardwright.launch.local import run_ranks
from shardwright.recipes.weights import load_weights
from shardwright.training.trainer import Trainer

SIZES = {"vocab_size": 301, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8}
SIZES |= {"intermediate_size": 64, "max_position_embeddings": 96, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.01}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.5, "high_freq_factor": 3.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 24}
FOUR = GROUPED | {"num_hidden_layers": 4}
GEMMA3 = FOUR | {"sliding_window": 7, "sliding_window_pattern": 3, "query_pre_attn_scalar": 5, "pad_token_id": None}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
GPT_OSS = FOUR | {"sliding_window": 7, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 7.0}
DEEPSEEK = SIZES | {"num_key_value_heads": 8, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6}
DEEPSEEK |= {"qk_rope_head_dim": 8, "v_head_dim": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 24}
DEEPSEEK |= {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "rms_norm_eps": 0.01}
LINEAR, FULL = "linear_attention", "full_attention"
HYBRID = FOUR | {"layer_types": [LINEAR, LINEAR, LINEAR, FULL], "pad_token_id": None, "linear_conv_kernel_dim": 3}
DELTA_NET = HYBRID | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
DELTA_NET |= {"linear_key_head_dim": 24, "linear_value_head_dim": 10}
QWEN_MOE = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 48}
HALF_ROTATED = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}}
KIMI_LINEAR = {key: value for key, value in DEEPSEEK.items() if key != "n_routed_experts"} | {"num_local_experts": 8}
KIMI_LINEAR |= {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL, LINEAR, LINEAR], "pad_token_id": None}
KIMI_LINEAR |= {"linear_num_heads": 4, "linear_head_dim": 6, "q_lora_rank": None}
GLM = FOUR | HALF_ROTATED | {key: DEEPSEEK[key] for key in ("n_routed_experts", "n_group", "topk_group")}
GLM |= {"num_experts_per_tok": 3, "moe_intermediate_size": 24, "attention_bias": True, "use_qk_norm": True}
OLMO3 = FOUR | {"sliding_window": 7, "pad_token_id": None}
OLMO3["rope_parameters"] = {FULL: YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
GEMMA2 = FOUR | {
    "sliding_window": 7,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 2.0,
    "pad_token_id": None,
}
HYBRIDS = {
    "qwen3_next": ("qwen3_next", QWEN_MOE | HALF_ROTATED | {"decoder_sparse_step": 2, "norm_topk_prob": False}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_MOE | {"layer_types": [LINEAR, FULL] * 2}),
    "olmo_hybrid": ("olmo_hybrid", DELTA_NET | {"rope_parameters": {"rope_theta": None}}),
    "kimi_linear": ("kimi_linear", KIMI_LINEAR),
}
TODAYS = {
    "olmo3": ("olmo3", OLMO3),
    "gemma2": ("gemma2", GEMMA2 | {"query_pre_attn_scalar": 5}),
    "glm4_moe": ("glm4_moe", GLM | {"routed_scaling_factor": 2.5}),
    "smollm3": ("smollm3", FOUR | {"no_rope_layer_interval": 3, "pad_token_id": None}),
    "olmo2": ("olmo2", FOUR | {"pad_token_id": None}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gpt_oss": ("gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False, "beta_fast": 2.0}}),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK | {"num_hidden_layers": 4, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.5}},
    ),
}
CASES = {
    **TODAYS,
    **HYBRIDS,
    "olmo_hybrid with rope": ("olmo_hybrid", FOUR | {"pad_token_id": None, "linear_allow_neg_eigval": False}),
    "phi3": ("phi3", SIZES | HALF_ROTATED | {"num_key_value_heads": 2, "sliding_window": 7, "pad_token_id": None}),
    "plain deepseek_v3": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False}),
    "qwen3 with yarn": ("qwen3", GROUPED | {"rope_parameters": YARN | {"attention_factor": 1.2}}),
    "llama": ("llama", GROUPED | {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "tied llama": ("llama", SIZES | {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 7}),
    "mistral without window": ("mistral", GROUPED | {"sliding_window": None}),
    "qwen2": ("qwen2", SIZES | {"num_key_value_heads": 2}),
    "qwen2 with window": ("qwen2", GROUPED | WINDOW | {"max_window_layers": 0}),
    "qwen3": ("qwen3", GROUPED | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {key: SIZES[key] for key in SIZES if key != "intermediate_size"} | {"layer_norm_epsilon": 0.01}),
    "gpt_neox": ("gpt_neox", SIZES | {"rotary_pct": 0.5, "rotary_emb_base": 50, "num_attention_heads": 4}),
    "serial gpt_neox": ("gpt_neox", SIZES | {"rotary_pct": 1.0, "use_parallel_residual": False, "hidden_act": "relu2"}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", GROUPED | EXPERTS | WINDOW | {"decoder_sparse_step": 2}),
    "renormalized qwen3_moe": ("qwen3_moe", GROUPED | EXPERTS | {"norm_topk_prob": True}),
}
TOKENS = torch.randint(300, (2, 64), generator=torch.Generator().manual_seed(0))  # [batch, seq]


def save_model(case, folder, tokenizer, dtype=torch.float32, **changes):
    """Every parameter is random and large, so that a swapped row or a lost setting shows in the logits."""
    import transformers  # here, since ranks import this file

    kind, settings = CASES[case]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings | changes)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.25, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(0, 0.3, generator=generator)
    model.to(dtype).save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    return folder


def reload(source, dtype=torch.float32):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # Its SDPA ignores the cap.
    return model.requires_grad_(False)


def their_logits(source, tokens=TOKENS):
    return reload(source)(tokens).logits


def our_logits(source, tokens=TOKENS):
    module = load_model(open_model(str(source)), torch.device("cpu"))
    return module.output(module.hidden(tokens.T)).transpose(0, 1)


def _logits_in_rank(world, checkpoints, tokens):
    results = []
    for checkpoint in checkpoints:
        trainer = Trainer(world, Config(model=checkpoint.config.model, parallel=world.layout))
        load_weights(world, trainer.optimizer.pieces("weight"), checkpoint.path)
        trainer.optimizer.start(updates=0)
        (module,) = trainer.pipeline.stages
        with torch.no_grad():
            results.append(module.eval().output(module.hidden(tokens.T)).transpose(0, 1).numpy())
    return results


def logits_at_tensor_2(sources, tokens=TOKENS):
    """Loaded as `init_from` loads them."""
    checkpoints = [open_model(str(source)).checkpoint for source in sources]
    ranks = run_ranks(ParallelConfig(tensor=2, data=1), _logits_in_rank, checkpoints, tokens)
    return [torch.from_numpy(logits) for logits in ranks[0]]


def difference(found, wanted):
    assert found.shape == wanted.shape
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
