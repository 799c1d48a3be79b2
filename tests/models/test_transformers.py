"""One process of ours against transformers' models under PyTorch's own AdamW and clipping."""

import pytest
import torch
import torch.nn.functional as F

from tests.observe import STEPS, Observation, assert_parity, global_batch, observe
from tests.support import GPT2, LLAMA, small_config


def split_qkv(fused, model):
    groups = fused.unflatten(0, (model.query_groups, -1, model.head_size))
    return [part.flatten(0, 2) for part in (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])]


def as_llama(ours, model):
    theirs = {
        "model.embed_tokens.weight": ours["embedding.words.weight"],
        "model.norm.weight": ours["decoder.final_norm.weight"],
    }
    if not model.share_embeddings_and_output_weights:
        theirs["lm_head.weight"] = ours["output.weight"]
    for n in range(model.num_layers):
        here, there = f"decoder.layers.{n}", f"model.layers.{n}"
        theirs[f"{there}.input_layernorm.weight"] = ours[f"{here}.attention_norm.weight"]
        theirs[f"{there}.post_attention_layernorm.weight"] = ours[f"{here}.mlp_norm.weight"]
        for kind in ("weight", "bias") if model.bias else ("weight",):
            names = [
                "self_attn.q",
                "self_attn.k",
                "self_attn.v",
                "self_attn.o",
                "mlp.up",
                "mlp.gate",
                "mlp.down",
            ]
            parts = [
                *split_qkv(ours[f"{here}.attention.qkv.{kind}"], model),
                ours[f"{here}.attention.proj.{kind}"],
                *ours[f"{here}.mlp.fc1.{kind}"].chunk(2),
                ours[f"{here}.mlp.fc2.{kind}"],
            ]
            theirs |= {f"{there}.{name}_proj.{kind}": part for name, part in zip(names, parts, strict=True)}
    return theirs


def as_gpt2(ours, model):
    theirs = {"wte.weight": ours["embedding.words.weight"], "wpe.weight": ours["embedding.positions"]}
    names = {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.proj": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.fc1": "mlp.c_fc",
        "mlp.fc2": "mlp.c_proj",
    }
    for kind in ("weight", "bias"):
        theirs[f"ln_f.{kind}"] = ours[f"decoder.final_norm.{kind}"]
        for n in range(model.num_layers):
            for here, there in names.items():
                tensor = ours[f"decoder.layers.{n}.{here}.{kind}"]
                tensor = torch.cat(split_qkv(tensor, model)) if here == "attention.qkv" else tensor
                theirs[f"h.{n}.{there}.{kind}"] = tensor.t()
    return {f"transformer.{name}": tensor for name, tensor in theirs.items()}


def llama(model):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=37,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=model.query_groups,
        head_dim=model.head_size,
        rms_norm_eps=model.layernorm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": model.rotary_base},
        attention_bias=model.bias,
        mlp_bias=model.bias,
        tie_word_embeddings=model.share_embeddings_and_output_weights,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config)


def gpt2(model):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=37,
        n_positions=model.max_position_embeddings,
        n_embd=32,
        n_inner=48,
        n_layer=4,
        n_head=4,
        activation_function="gelu_new" if model.openai_gelu else "gelu",
        layer_norm_epsilon=model.layernorm_epsilon,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation="eager",
    )
    return GPT2LMHeadModel(config).eval()


def train_reference(reference, weights, optim):
    parameters = dict(reference.named_parameters())
    assert parameters.keys() == weights.keys()
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])
    plain = [p for name, p in parameters.items() if name.endswith("bias") or "norm" in name or ".ln_" in name]
    decayed = [p for p in parameters.values() if not any(p is other for other in plain)]
    adam = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": optim.weight_decay}, {"params": plain, "weight_decay": 0}],
        lr=optim.lr,
        betas=(optim.beta1, optim.beta2),
        eps=optim.eps,
    )
    losses, norms, gradients = [], [], []
    for step in range(1, STEPS + 1):
        tokens, labels = global_batch(step)
        loss = F.cross_entropy(reference(tokens).logits.flatten(0, 1), labels.flatten(), ignore_index=-1)
        adam.zero_grad()
        loss.backward()
        losses.append(loss.item())
        gradients.append({name: p.grad.clone() for name, p in parameters.items()})
        norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), optim.clip_grad or torch.inf).item())
        adam.step()
    return Observation(losses, norms, gradients, weights, {name: p.detach() for name, p in parameters.items()})


WHOLE_HEADS = {"num_query_groups": 4}
UNUSUAL = {
    "kv_channels": 12,
    "num_query_groups": 1,
    "rotary_base": 500,
    "layernorm_epsilon": 0.01,
    "bias": True,
}


@pytest.mark.parametrize(
    ("options", "optim", "build", "rename"),
    [
        (LLAMA, {}, llama, as_llama),
        (LLAMA | UNUSUAL | {"share_embeddings_and_output_weights": True}, {"clip_grad": 0}, llama, as_llama),
        (GPT2 | WHOLE_HEADS, {"clip_grad": 0.1, "weight_decay": 0.5}, gpt2, as_gpt2),
        (WHOLE_HEADS | {"max_position_embeddings": 20}, {"beta1": 0.5, "beta2": 0.8}, gpt2, as_gpt2),
    ],
    ids=["llama", "unusual llama", "gpt2", "gpt2 with exact gelu"],
)
def test_loss_gradients_and_updates_match(options, optim, build, rename):
    config = small_config(options, optim=optim)
    model, ours = config.model, observe(config)
    ours = ours._replace(
        gradients=[rename(step, model) for step in ours.gradients],
        before=rename(ours.before, model),
        after=rename(ours.after, model),
    )
    assert min(ours.norms) > config.optim.clip_grad  # so that clipping, where it is on, acts
    assert_parity(ours, train_reference(build(model), ours.before, config.optim))
