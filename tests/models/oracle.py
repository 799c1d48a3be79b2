"""The decoder as docs/reference.md defines it, in float64, one head and token at a time. It shares no code with ours.

Tensors are `[seq, batch, hidden]`, and `weights` go by the names of a checkpoint, without `decoder.`.
"""

import itertools
import math
from functools import partial

import torch

DEFAULTS = {
    "num_query_groups": None,
    "kv_channels": None,
    "transformer_block_type": "pre_ln",
    "layer_type": "encoder",
    "normalization": "layernorm",
    "layernorm_epsilon": 1e-5,
    "activation": "gelu",
    "openai_gelu": False,
    "bias": True,
    "qkv_bias": None,
    "qk_layernorm": False,
    "headscale": False,
    "normalize_attention_scores": True,
    "decoder_attn_mask_type": "causal",
    "sliding_window": None,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "rotary_percentage": 1,
    "rotary_scaling_factor": None,
    "rotary_low_freq_factor": 1,
    "rotary_high_freq_factor": 4,
    "rotary_original_max_positions": 8192,
    "rotary_scaling_type": "llama3",
    "rotary_beta_fast": 32,
    "rotary_beta_slow": 1,
    "rotary_truncate": True,
    "rotary_attention_factor": None,
    "rotary_mscale": None,
    "rotary_mscale_all_dim": None,
    "qk_layernorm_across_heads": False,
    "attention_sinks": False,
    "query_pre_attn_scalar": None,
    "global_layer_every": None,
    "no_rope_layers": None,
    "local_rotary_base": None,
    "moe_dense_layers": None,
    "moe_groups": 1,
    "moe_top_groups": 1,
    "moe_router_bias": False,
    "moe_scaling_factor": 1,
    "num_moe_experts": 1,
    "moe_frequency": 1,
    "moe_top_k": 1,
    "moe_router": None,
    "moe_renormalize": False,
    "moe_shared_experts": 0,
    "moe_capacity_factor": None,
    "moe_aux_loss_coeff": 0,
    "moe_z_loss_coeff": 0,
    "moe_expert_bias": False,
}


def slopes(heads):
    if math.log2(heads).is_integer():
        return [2 ** (-8 * a / heads) for a in range(1, heads + 1)]
    lower = 2 ** math.floor(math.log2(heads))
    return slopes(lower) + slopes(2 * lower)[0::2][: heads - lower]


def sinkhorn(logits):
    scaled = logits.detach().exp()
    for _ in range(5000):
        scaled = scaled / scaled.sum(0) / scaled.shape[1]
        scaled = scaled / scaled.sum(1, keepdim=True) / scaled.shape[0]
    return scaled


class Oracle:
    def __init__(self, weights, training=True, **options):
        vars(self).update(DEFAULTS | options)
        self.w, self.training, self.extra_loss = weights, training, 0
        self.d = self.kv_channels or self.hidden_size // self.num_attention_heads
        self.groups = self.num_query_groups or self.num_attention_heads

    def __call__(self, x, mask=None, context=None, context_mask=None, documents=None):
        self.mask = mask
        for layer in range(self.num_layers):
            parts = {"attention": partial(self.self_attention, mask=mask, documents=documents)}
            if (self.layer_type[layer] if isinstance(self.layer_type, list) else self.layer_type) == "decoder":
                parts["cross_attention"] = partial(self.cross_attention, context=context, mask=context_mask)
            x = self.block(x, f"layers.{layer}", parts | {"mlp": self.mlp_of(layer)})
        return x if self.transformer_block_type == "post_ln" else self.norm(x, "final_norm")

    def mlp_of(self, layer):
        place = layer - (self.moe_frequency - 1 if self.moe_dense_layers is None else self.moe_dense_layers)
        return self.mixture if self.num_moe_experts > 1 and place >= 0 and place % self.moe_frequency == 0 else self.mlp

    def block(self, x, name, parts):
        """A part may also return where it acts."""
        kind, start = self.transformer_block_type, x
        for part, function in parts.items():
            here = f"{name}.{part}"
            y = function(
                x
                if kind in ("post_ln", "reordered_norm")
                else self.norm(start if kind == "parallel" else x, f"{here}_norm"),
                here,
            )
            y, acts = y if isinstance(y, tuple) else (y, torch.tensor(True))
            if kind in ("reordered_norm", "sandwich_norm") or (kind == "normformer" and part != "mlp"):
                y = self.norm(y, f"{here}_output_norm")
            x = torch.where(acts, self.norm(x + y, f"{here}_norm") if kind == "post_ln" else x + y, x)
        return x

    def get(self, name, expert=None):
        return self.w[name] if expert is None else self.w[name].chunk(self.num_moe_experts)[expert]

    def linear(self, x, name, bias, expert=None):
        return x @ self.get(f"{name}.weight", expert).T + (self.get(f"{name}.bias", expert) if bias else 0)

    def norm(self, x, name, expert=None):
        gain = self.get(f"{name}.weight", expert) + self.normalization.endswith("1p")
        if self.normalization.startswith("rmsnorm"):
            return x / torch.sqrt((x**2).mean(-1, keepdim=True) + self.layernorm_epsilon) * gain
        deviation = torch.sqrt(x.var(-1, correction=0, keepdim=True) + self.layernorm_epsilon)
        return (x - x.mean(-1, keepdim=True)) / deviation * gain + self.get(f"{name}.bias", expert)

    def gelu(self, u):
        if self.openai_gelu:
            return u / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3)))
        return u / 2 * (1 + torch.erf(u / math.sqrt(2)))

    def mlp(self, x, name, expert=None):
        u = self.linear(x, f"{name}.fc1", self.bias, expert)
        value, gate = u.chunk(2, -1)
        wide = {
            "gelu": self.gelu(u),
            "approx-gelu": u / (1 + torch.exp(-1.702 * u)),
            "squared-relu": u.clamp(min=0) ** 2,
            "geglu": value * self.gelu(gate),
            "reglu": value * gate.clamp(min=0),
            "swiglu": value * gate / (1 + torch.exp(-gate)),
            "clamped-swiglu": (value.clamp(-1, 1) + 1)
            * gate.clamp(max=1)
            / (1 + torch.exp(-1.702 * gate.clamp(max=1))),
            "glu": value / (1 + torch.exp(-gate)),
        }[self.activation.replace("fast-", "")]
        if self.transformer_block_type == "normformer":
            wide = self.norm(wide, f"{name}.norm", expert)
        return self.linear(wide, f"{name}.fc2", self.bias, expert)

    def mixture(self, x, name):
        real = torch.ones(x.shape[:2], dtype=torch.bool) if self.mask is None else self.mask
        tokens, experts, k = x[real], self.num_moe_experts, self.moe_top_k
        router = self.moe_router or ("sinkhorn" if k == 1 else "softmax")
        logits = self.linear(tokens, f"{name}.router", self.moe_router_bias)
        scores = logits.softmax(1) if router == "softmax" else logits.sigmoid()
        merit = sinkhorn(logits) if router == "sinkhorn" and self.training else scores
        if self.moe_expert_bias:
            merit = merit + self.w[f"{name}.router.expert_bias"]
        has_limit = self.moe_capacity_factor and self.training
        capacity = math.ceil(self.moe_capacity_factor * len(tokens) * k / experts) if has_limit else math.inf
        outputs, counts = [], [0] * experts
        for t, token in enumerate(tokens):
            groups = sorted(
                torch.arange(experts).chunk(self.moe_groups), key=lambda g: -merit[t, g].topk(2).values.sum()
            )
            allowed = torch.cat(groups[: self.moe_top_groups]).tolist()
            best = [e for e in merit[t].argsort(descending=True).tolist() if e in allowed][:k]
            total = (scores[t, best].sum() if self.moe_renormalize else 1) / self.moe_scaling_factor
            outputs.append(0 * token)
            for e in best:
                counts[e] += 1
                if counts[e] <= capacity:
                    outputs[-1] = outputs[-1] + scores[t, e] / total * self.mlp(token, f"{name}.experts", e)
        mean_probability = (scores / scores.sum(1, keepdim=True)).mean(0)
        aux_loss = experts * sum(counts[e] / (len(tokens) * k) * mean_probability[e] for e in range(experts))
        z_loss = (logits.exp().sum(1).log() ** 2).mean()
        self.extra_loss = self.extra_loss + self.moe_aux_loss_coeff * aux_loss + self.moe_z_loss_coeff * z_loss
        routed = torch.zeros_like(x).index_put((real,), torch.stack(outputs))
        return routed + self.mlp(x, f"{name}.shared") if self.moe_shared_experts else routed

    def project(self, x, name):
        """`[seq, batch, groups, heads of a group, d]`"""
        y = self.linear(x, name, self.bias if self.qkv_bias is None else self.qkv_bias)
        return y.view(*x.shape[:2], self.groups, -1, self.d)

    def kind_of(self, name):
        every = self.global_layer_every
        return "global" if every and int(name.split(".")[-2]) % every == every - 1 else "local"

    def self_attention(self, x, name, mask, documents):
        window = None if self.kind_of(name) == "global" else self.sliding_window

        def sees(b, i, j):
            return (
                (j <= i or self.decoder_attn_mask_type == "padding")
                and (window is None or abs(i - j) < window)
                and (mask is None or bool(mask[i, b] and mask[j, b]))
                and (documents is None or bool(documents[i, b] == documents[j, b]))
            )

        fused = self.project(x, f"{name}.qkv")
        return self.attend(name, fused[..., :-2, :], fused[..., -2, :], fused[..., -1, :], sees, has_positions=True)

    def cross_attention(self, x, name, context, mask):
        query, fused = self.project(x, f"{name}.query"), self.project(context, f"{name}.kv")
        return self.attend(name, query, *fused.unbind(3), lambda b, i, j: mask is None or bool(mask[j, b]), False)

    def attend(self, name, queries, keys, values, sees, has_positions):
        (length, batch), heads = queries.shape[:2], self.num_attention_heads
        mixed = torch.zeros(length, batch, heads, self.d, dtype=torch.float64)
        if self.qk_layernorm_across_heads:
            queries, keys = (
                self.norm(part.flatten(2), f"{name}.{kind}_norm").view(part.shape)
                for part, kind in ((queries, "query"), (keys, "key"))
            )
        for b in range(batch):
            visible = torch.tensor([[sees(b, i, j) for j in range(len(keys))] for i in range(length)])
            for a in range(heads):
                group, member = divmod(a, heads // self.groups)
                q, k = queries[:, b, group, member], keys[:, b, group]
                if self.qk_layernorm and not self.qk_layernorm_across_heads:
                    q, k = self.norm(q, f"{name}.query_norm"), self.norm(k, f"{name}.key_norm")
                if has_positions:
                    q, k = self.turn(q, +1, self.kind_of(name)), self.turn(k, -1, self.kind_of(name))
                scores = (
                    q
                    @ k.T
                    / (math.sqrt(self.query_pre_attn_scalar or self.d) if self.normalize_attention_scores else 1)
                )
                odds = (scores + (self.position_bias(a, length) if has_positions else 0)).exp() * visible
                totals = odds.sum(1, keepdim=True) + ~visible.any(1, keepdim=True)
                if self.attention_sinks and has_positions:
                    totals = totals + self.w[f"{name}.sinks"][a].exp()
                scale = self.w[f"{name}.head_scale"][a] if self.headscale else 1
                mixed[:, b, a] = scale * (odds / totals) @ values[:, b, group]
        return self.linear(mixed.flatten(2), f"{name}.proj", self.bias)

    def frequency(self, i, r):
        frequency = self.rotary_base ** (-2 * i / r)
        wavelength, original = 2 * math.pi / frequency, self.rotary_original_max_positions
        low, high, factor = self.rotary_low_freq_factor, self.rotary_high_freq_factor, self.rotary_scaling_factor
        if factor and self.rotary_scaling_type == "linear":
            return frequency / factor
        if factor and self.rotary_scaling_type == "yarn":
            # The pairs that turn beta times in the original context.
            first, last = (
                r / 2 * math.log(original / (2 * math.pi * beta)) / math.log(self.rotary_base)
                for beta in (self.rotary_beta_fast, self.rotary_beta_slow)
            )
            first, last = (math.floor(first), math.ceil(last)) if self.rotary_truncate else (first, last)
            slowed = min(max((i - max(first, 0)) / (min(last, r - 1) - max(first, 0)), 0), 1)
            return slowed * frequency / factor + (1 - slowed) * frequency
        if factor is None or wavelength < original / high:
            return frequency
        if wavelength > original / low:
            return frequency / factor
        blend = (original / wavelength - low) / (high - low)
        return (1 - blend) * frequency / factor + blend * frequency

    def magnitude(self):
        if self.rotary_scaling_type != "yarn":
            return 1
        own, of_all = (self.rotary_mscale, self.rotary_mscale_all_dim) if self.rotary_mscale else (1, 0)
        growth = 0.1 * math.log(self.rotary_scaling_factor)
        return self.rotary_attention_factor or (1 + own * growth) / (1 + of_all * growth)

    def turn(self, x, sign, layers="local"):
        kind, d, own_base = self.position_embedding_type, self.d, layers == "local" and self.local_rotary_base
        if kind not in ("rope", "xpos") or self.no_rope_layers == layers:
            return x
        r, place, out = int(d * self.rotary_percentage), torch.arange(len(x), dtype=torch.float64), x.clone()
        for i in range(r // 2):
            first, second = (i, i + r // 2) if kind == "rope" else (2 * i, 2 * i + 1)
            frequency, length = (own_base ** (-2 * i / r), 1) if own_base else (self.frequency(i, r), self.magnitude())
            pair = length * torch.complex(x[:, first], x[:, second]) * torch.exp(1j * place * frequency)
            if kind == "xpos":
                pair = pair * ((2 * i + 0.4 * d) / (1.4 * d)) ** (sign * (place - len(x) / 2) / 2048)
            out[:, first], out[:, second] = pair.real, pair.imag
        return out

    def position_bias(self, a, length):
        kind, d, n = self.position_embedding_type, self.d, self.num_attention_heads

        def at(t):
            if kind == "alibi":
                return -slopes(n)[a] * t
            if kind == "relative":
                bucket = t if t < 16 else min(31, 16 + math.floor(16 * math.log(t / 16) / math.log(8)))
                return self.w["positions.table"][a, bucket]
            if kind == "kerple" and t:
                slope, stretch, power = (self.w[f"positions.{name}"][a] for name in ("slope", "stretch", "power"))
                return -slope * torch.log(1 + stretch * t**power)
            if kind == "sandwich":
                overlap = sum(math.cos(t / 10000 ** (2 * i / d)) for i in range(1, d // 2 + 1))
                return (overlap - d / 2) / (8 * (a + 1) / n)
            return 0

        row = torch.stack([torch.as_tensor(at(t), dtype=torch.float64) for t in range(length)])
        return row[[abs(i - j) for i, j in itertools.product(range(length), repeat=2)]].view(length, length)
