"""The table of Qwen-VL's tensors, under Hugging Face's names and under MindFormers', in the order of a .ckpt."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class NameMapping:
    """Maps one tensor of Hugging Face's to one or more of MindFormers'."""

    source: str
    """The name in Hugging Face."""
    target: str
    """The name in MindFormers. If there are `parts`, the name of a part replaces its `{}`."""
    shape: str
    """The shape of a target, as the names of sizes with optional factors, such as `3*hidden hidden`."""
    parts: tuple[str, ...] = ()
    """The targets into which the source's rows are split, in their order."""
    by_head: bool = False
    """True if the source has the parts one after another within every attention head, and not as three blocks."""
    transposed: bool = False

    @property
    def targets(self) -> list[str]:
        return [self.target.format(part) for part in self.parts] or [self.target]

    @property
    def has_vocab_rows(self) -> bool:
        return self.shape.startswith("vocab")


def _prefixed(source_prefix: str, target_prefix: str, mappings: list[NameMapping]) -> list[NameMapping]:
    return [
        replace(mapping, source=source_prefix + mapping.source, target=target_prefix + mapping.target)
        for mapping in mappings
    ]


def _same_name(name: str, shape: str) -> NameMapping:
    return NameMapping(name, name, shape)


def _norm(name: str, size: str) -> list[NameMapping]:
    return [NameMapping(f"{name}.weight", f"{name}.gamma", size), NameMapping(f"{name}.bias", f"{name}.beta", size)]


def _vision_attention(in_proj: str, size: str, by_head: bool) -> list[NameMapping]:
    return [
        NameMapping(f"attn.{in_proj}weight", "attn.dense{}.weight", f"{size} {size}", ("1", "2", "3"), by_head),
        NameMapping(f"attn.{in_proj}bias", "attn.dense{}.bias", size, ("1", "2", "3"), by_head),
        NameMapping("attn.out_proj.weight", "attn.projection.weight", f"{size} {size}", transposed=True),
        NameMapping("attn.out_proj.bias", "attn.projection.bias", size),
    ]


def language_mappings(num_layers: int, fused_qkv: bool = False) -> list[NameMapping]:
    """Return the table of Qwen's language model, which can stand alone. The output layer is last."""
    qkv_name = "w" if fused_qkv else "w{}"
    qkv_rows = "3*hidden" if fused_qkv else "hidden"
    parts = () if fused_qkv else ("q", "k", "v")
    layer = [
        NameMapping("ln_1.weight", "attention_norm.weight", "hidden"),
        NameMapping("attn.c_attn.weight", f"attention.{qkv_name}.weight", f"{qkv_rows} hidden", parts),
        NameMapping("attn.c_attn.bias", f"attention.{qkv_name}.bias", qkv_rows, parts),
        NameMapping("attn.c_proj.weight", "attention.wo.weight", "hidden hidden"),
        NameMapping("ln_2.weight", "ffn_norm.weight", "hidden"),
        # Qwen applies SiLU to w2, and MindFormers' Qwen to w3. In LLaMA it is w1.
        NameMapping("mlp.w1.weight", "feed_forward.w1.weight", "ffn hidden"),
        NameMapping("mlp.w2.weight", "feed_forward.w3.weight", "ffn hidden"),
        NameMapping("mlp.c_proj.weight", "feed_forward.w2.weight", "hidden ffn"),
    ]
    model = [NameMapping("transformer.wte.weight", "transformer.wte.embedding_weight", "vocab hidden")]
    for number in range(num_layers):
        model += _prefixed(f"transformer.h.{number}.", f"transformer.layers.{number}.", layer)
    model += [_same_name("transformer.ln_f.weight", "hidden"), _same_name("lm_head.weight", "vocab hidden")]
    return _prefixed("", "llm_model.", model)


def vision_mappings(num_blocks: int, projected: bool) -> list[NameMapping]:
    """Return the table of the vision encoder. It is `projected` if its width differs from that of its output."""
    block = [
        *_norm("ln_1", "width"),
        *_norm("ln_2", "width"),
        *_vision_attention("in_proj.", "width", by_head=True),
        _same_name("mlp.c_fc.weight", "mlp width"),
        _same_name("mlp.c_fc.bias", "mlp"),
        _same_name("mlp.c_proj.weight", "width mlp"),
        _same_name("mlp.c_proj.bias", "width"),
    ]
    pool = [
        _same_name("pos_embed", "queries output"),
        _same_name("query", "queries output"),
        *([_same_name("kv_proj.weight", "output width")] if projected else []),
        *_vision_attention("in_proj_", "output", by_head=False),
        *_norm("ln_q", "output"),
        *_norm("ln_kv", "output"),
    ]
    blocks = []
    for number in range(num_blocks):
        prefix = f"transformer.resblocks.{number}."
        blocks += _prefixed(prefix, prefix, block)
    model = [
        _same_name("positional_embedding", "positions width"),
        _same_name("proj", "output output"),
        _same_name("conv1.weight", "width colours patch patch"),
        *_norm("ln_pre", "width"),
        *blocks,
        *_prefixed("attn_pool.", "attn_pool.", pool),
        *_norm("ln_post", "output"),
    ]
    return _prefixed("transformer.visual.", "vision_encoder.", model)
