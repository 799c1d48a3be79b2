"""The keys of the `model` section, each with its type, range, default and description."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from shardwright.conf.parse import Constraint, Count, Natural, NonNegative, Positive, Probability

PositionType = Literal["learned_absolute", "rope", "alibi", "relative", "kerple", "sandwich", "xpos", "none"]
BlockType = Literal["pre_ln", "post_ln", "normformer", "parallel", "reordered_norm", "sandwich_norm"]
LayerType = Literal["encoder", "decoder", "retrieval_decoder"]
EmbeddingSplit = Literal["vocab", "hidden", "replicated"]
Portion = Annotated[float, Constraint(lambda x: 0 < x <= 1, "above 0 and at most 1")]


@dataclass(frozen=True, kw_only=True)
class SpecTransform:
    """A recipe that has changed the model's layers with its `transform_spec`, and the options that it had."""

    recipe: str
    options: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"the transform of recipe={self.recipe} with the options {self.options or {}}"


@dataclass(frozen=True, kw_only=True)
class ModelKeys:
    arch: str = "transformer"
    """`transformer`, or `retro` for a decoder with retrieval (docs/retro.md)."""
    num_layers: Count
    """The number of transformer layers."""
    hidden_size: Count
    """The width of the residual stream."""
    ffn_hidden_size: Count
    """The width of the MLP. With a gated activation, it is the width of each branch."""
    num_attention_heads: Count
    """The number of query heads."""
    init_method_std: Positive = 0.02
    """The standard deviation of the initial weights. For output projections it is divided by √(2 × layers). Biases
    start at 0."""

    transformer_block_type: BlockType = "pre_ln"
    """Where a block has its norms. Below, F is attention or the MLP, each N is a separate norm, and D is hidden
    dropout.
    * `pre_ln`: x += D(F(N x)).
    * `post_ln`: x = N(x + D(F x)). It is the only type without a final norm.
    * `normformer`: as `pre_ln`, with one more norm on the attention's output, and one over the MLP's whole width before
      its second matmul.
    * `parallel`: as `pre_ln`, but attention and MLP both read the block's input.
    * `reordered_norm`, as in OLMo 2: x += D(N(F x)).
    * `sandwich_norm`, as in Gemma 3: x += D(N(F(N x))).
    """
    layer_type: LayerType | list[LayerType] = "encoder"
    """One value, or a list with one for each layer. `encoder` is the usual layer of a language model.
    `retrieval_decoder` is a retrieval layer of RETRO. `decoder` is for `get_decoder_model` only: it adds
    cross-attention between self-attention and the MLP, with norms placed as for self-attention. Its context is not
    normalised and has no positions."""
    attention: str = "gqa"
    """The mixer. `gqa` is multi-head attention, or grouped-query attention (GQA) with `model.num_query_groups`. `mla`
    is DeepSeek-V3's multi-head latent attention (MLA), which takes RoPE or no positions. `gated_delta_net` and `kda`
    are linear attention (docs/hybrids.md). A plugin can add others."""
    layer_pattern: list[str | dict[str, Any]] | None = None
    """A list of kinds of layer, which repeats over the model's layers (docs/model.md). An entry is a mixer's name, or a
    mapping of the keys that differ in that kind of layer, such as `{attention:mla,options:{kv_lora_rank:32}}` or
    `{sliding_window:1024,repeat:5}`."""
    transforms: list[SpecTransform] | None = None
    """The recipes that have changed this model's layers (docs/plugins.md). A run fills it in, so that its checkpoints
    describe the model that it trained."""
    mlp: str = "dense"
    """The MLP of the layers without MoE: `dense`, or a plugin's."""
    normalization: str = "layernorm"
    """`layernorm`, `rmsnorm` (RMSNorm) or a plugin's. `layernorm1p` and `rmsnorm1p` have the gain 1 + g, where g starts
    at 0. `low_precision_layernorm` runs in 16 bits even on an fp32 residual stream."""
    activation: str = "gelu"
    """`gelu`, `approx-gelu` (u·sigmoid(1.702u)), `squared-relu` or a plugin's. The gated ones are `swiglu` (SwiGLU),
    `geglu`, `reglu` and `glu` (sigmoid). `fast-swiglu`, `fast-geglu` and `fast-reglu` are the same functions.
    `clamped-swiglu` is gpt-oss's: (value + 1) × `approx-gelu`(gate), where both are capped at
    `model.options.swiglu_limit`, and the value is also capped from below."""
    options: dict[str, Any] | None = None
    """The options of the chosen attention, MLP, norm and activation. Set one with `+model.options.NAME=VALUE`, or
    without the `+` if a preset has it."""
    layernorm_epsilon: Positive = 1e-5
    """The epsilon of the norms."""
    openai_gelu: bool = False
    """Use the tanh approximation of GELU."""
    bias: bool = True
    """Whether the linear layers of attention and MLP have biases."""
    fp32_residual_connection: bool = False
    """Keep the residual stream in fp32, also between pipeline stages."""
    hidden_dropout: Probability = 0.1
    """Dropout after the embedding and after each sublayer. A dropout mask depends only on the seed, step, sample, layer
    and element, so it is the same on every layout and micro-batch size. The `model=` presets turn dropout off."""
    attention_dropout: Probability = 0.1
    """Dropout on the attention probabilities. It rules out SDPA: a GPU then runs flex attention twice, and a CPU runs
    the unfused attention."""
    ffn_dropout: Probability = 0.0
    """Dropout after the MLP's activation."""

    num_query_groups: Count | None = None
    """The number of key-value heads, for grouped-query attention (GQA). 1 is multi-query attention (MQA). The default
    is one for each query head."""
    kv_channels: Count | None = None
    """The size of a head. The default is the hidden size divided by the number of heads."""
    qkv_bias: bool | None = None
    """Whether the query, key and value projections have biases. The default is `model.bias`."""
    qk_layernorm: bool = False
    """QK-norm: normalise each head's query and key before RoPE. All heads share the gains."""
    qk_layernorm_across_heads: bool = False
    """With `model.qk_layernorm`, normalise all heads' queries as one vector, and likewise the keys, as OLMo 2 does."""
    headscale: bool = False
    """Multiply each head's output by a learned factor, which starts at 1."""
    attention_sinks: bool = False
    """Each head learns one more logit, which starts at 0. It takes part in the softmax, and has no value vector."""
    attention_output_gate: bool = False
    """Gated attention, as in Qwen3-Next: multiply each head's output by the sigmoid of one more projection."""
    attn_logit_softcapping: Positive | None = None
    """Soft-capping, as in Gemma 2: with c, an attention logit x becomes c·tanh(x/c), before any position bias."""
    qk_clip: Positive | None = None
    """QK-clip, which keeps attention stable under Muon. If a head's largest logit in a step is above this, its query
    and key weights are then scaled down to match. Kimi K2 has 100. See docs/optimizers.md."""
    normalize_attention_scores: bool = True
    """Divide the attention logits by the square root of the head size."""
    query_pre_attn_scalar: Positive | None = None
    """Divide the attention logits by the square root of this, in place of the head size's."""
    decoder_attn_mask_type: Literal["causal", "padding"] = "causal"
    """`padding` is bidirectional attention among the real tokens. It is for `get_decoder_model` only, and a run refuses
    it."""
    sliding_window: Count | None = None
    """Sliding-window attention: a query sees only this many keys, its own included."""
    reset_attention_mask: bool = False
    """Document masking: a token attends only to its own document. An end token belongs to the document that it ends.
    Positions are not reset."""
    global_layer_every: Count | None = None
    """With N, every Nth layer is global and has full attention. The other layers are local, and only they have the
    `model.sliding_window`."""
    no_rope_layers: Literal["local", "global"] | None = None
    """With `model.global_layer_every`, the kind of layer that has no RoPE (NoPE). SmolLM3 has `global`."""
    local_rotary_base: Positive | None = None
    """With `model.global_layer_every`, the RoPE base of the local layers, which then have no RoPE scaling, as in Gemma
    3."""

    position_embedding_type: PositionType = "learned_absolute"
    """Below, d is the head size, t is the distance from a query to a key, and a is a head's number from 1 to n. All
    layers share the parameters of `relative` and `kerple`.
    * `learned_absolute`: a table that is added to the word embeddings.
    * `rope`: RoPE on the first r features of a head. Feature i pairs with feature i + r/2, at the frequency
      `rotary_base`^(-2i/r).
    * `xpos`: RoPE on all features, in adjacent pairs. Pair i of a logit decays as ((2i + 0.4d)/(1.4d))^(t/2048).
    * `alibi`: ALiBi adds -s·t, with the slope s = 2^(-8a/n). If n is not a power of two, the slopes for the next lower
      power p are followed by every other slope for 2p.
    * `relative`: T5's learned bias, with 32 buckets a head. They are exact below 16, and logarithmic up to 128.
    * `kerple`: adds -B·log(1 + A·t^P), learned for each head. B starts at ALiBi's slope. A and P start at 1, and count
      as at least 1e-6.
    * `sandwich`: adds (Σ cos(t/10000^(2i/d)) - d/2)/(8a/n), summed over i from 1 to d/2.
    * `none`: no positions.
    """
    max_position_embeddings: Count | None = None
    """The number of rows in the table of learned positions. The default is `train.seq_length`."""
    rotary_base: Positive = 10000.0
    """The base of RoPE's frequencies, also called theta."""
    rotary_percentage: Portion = 1.0
    """The share of a head's features that RoPE rotates."""
    rotary_scaling_factor: Positive | None = None
    """RoPE scaling: extends the context by dividing frequencies by this factor."""
    rotary_scaling_type: Literal["llama3", "linear", "yarn"] = "llama3"
    """Which frequencies RoPE scaling divides. `linear` divides all. `llama3` and `yarn` (YaRN) divide the low ones,
    keep the high ones, and interpolate between them."""
    rotary_low_freq_factor: Positive = 1.0
    """`llama3` scaling divides the frequencies that have fewer cycles than this in the original context."""
    rotary_high_freq_factor: Positive = 4.0
    """`llama3` scaling keeps the frequencies that have more cycles than this in the original context."""
    rotary_original_max_positions: Count = 8192
    """The original context length, for `llama3` and `yarn` scaling."""
    rotary_beta_fast: Positive = 32.0
    """YaRN keeps the frequencies that have more cycles than this in the original context."""
    rotary_beta_slow: Positive = 1.0
    """YaRN divides the frequencies that have fewer cycles than this in the original context."""
    rotary_truncate: bool = True
    """Round the ends of YaRN's interpolation to whole pairs of features."""
    rotary_attention_factor: Positive | None = None
    """YaRN multiplies the rotated features by this. With m(x) = 1 + 0.1·x·ln(`rotary_scaling_factor`), the default is
    m(1), or m(`rotary_mscale`)/m(`rotary_mscale_all_dim`) if both of those are set."""
    rotary_mscale: NonNegative | None = None
    """YaRN's `mscale`, which enters the default of `model.rotary_attention_factor`."""
    rotary_mscale_all_dim: NonNegative | None = None
    """YaRN's `mscale_all_dim`, which enters the default of `model.rotary_attention_factor`. MLA also multiplies its
    logits by the square of m(this)."""

    vocab_size: Count | None = None
    """The default is the tokenizer's size, and it may be larger. It is also the size of a tokenizer that the run
    trains."""
    share_embeddings_and_output_weights: bool = True
    """Tie the output layer to the word embedding."""
    output_bias: bool = False
    """Add a bias to the logits."""
    final_logit_softcapping: Positive | None = None
    """Soft-capping of the output layer: with c, a logit x becomes c·tanh(x/c)."""
    freeze_embedding: bool = False
    """The word and position embeddings, and therefore a tied output layer, get no gradient, weight decay or optimizer
    state. Only a new run with `init_from` can unfreeze them."""
    scale_embedding: bool = False
    """Multiply the word embeddings by the square root of the hidden size, as Gemma does."""
    mtp_num_layers: Natural = 0
    """Multi-token prediction (MTP), as in DeepSeek-V3: add this many layers, each of which predicts one token further
    ahead. Each is a block like the model's last. It reads the previous depth's hidden states and the next token's
    embedding, and shares the embedding and the output layer. These layers are on the last pipeline stage. With document
    masking, no label crosses the end of a document. With `init_from`, 0 drops them."""
    mtp_loss_scaling_factor: Positive = 0.1
    """The weight of the MTP layers' mean loss in the gradient. That loss is logged without the factor as `mtp_loss`,
    and is not part of `loss`."""

    num_moe_experts: Count = 1
    """The number of experts in an MoE layer. Each expert is an MLP like the model's own. 1 is a dense model. The `moe=`
    presets set this and the routing."""
    moe_frequency: Count = 1
    """With N, every Nth layer is an MoE layer."""
    moe_dense_layers: Natural | None = None
    """The number of dense layers before the first MoE layer. The default is `model.moe_frequency` minus 1."""
    moe_top_k: Count = 1
    """The number of experts that each token is routed to."""
    moe_groups: Count = 1
    """Group-limited routing: the experts form this many groups. A group's score is the sum of its two best experts'
    scores."""
    moe_top_groups: Count = 1
    """A token chooses its experts only from this many of its best groups."""
    moe_router: Literal["softmax", "sigmoid", "sinkhorn"] | None = None
    """How the router scores experts from its fp32 logits. The default is `sinkhorn` at top 1, and otherwise `softmax`.
    `sinkhorn` weighs an expert by the sigmoid. In training it chooses the expert after it has scaled exp(logits) to
    even row and column sums, to within 1e-4 in at most 1,000 iterations."""
    moe_router_bias: bool = False
    """Add a learned bias to the router's logits."""
    moe_renormalize: bool = False
    """Scale the weights of a token's chosen experts so that they sum to 1."""
    moe_scaling_factor: Positive = 1.0
    """Multiplies the weights of the chosen experts."""
    moe_ffn_hidden_size: Count | None = None
    """The width of an expert. The default is `model.ffn_hidden_size`."""
    moe_shared_experts: Natural = 0
    """The number of shared experts, which every token passes. They are computed as one MLP of their joint
    width."""
    moe_shared_expert_gate: bool = False
    """Weigh the shared experts' output by the sigmoid of a learned projection of the token, as in Qwen3-Next."""
    moe_dropout: Probability = 0.0
    """Replaces `model.ffn_dropout` inside the experts."""
    moe_capacity_factor: Positive | None = None
    """In training, an expert takes at most this many times its even share of a micro-batch, and earlier positions go
    first. Without it, routing is dropless. It saves work only with `parallel.expert`."""
    moe_aux_loss_coeff: NonNegative = 0.0
    """The coefficient of the auxiliary load-balancing loss. With E experts, that loss is E · Σ (an expert's share of
    the choices × its mean share of the scores), which is 1 in perfect balance."""
    moe_z_loss_coeff: NonNegative = 0.0
    """The coefficient of the router's z-loss, which is the mean of logsumexp(logits)²."""
    moe_expert_bias: bool = False
    """Load balancing without an auxiliary loss, as in DeepSeek-V3. A bias is added to the scores when experts are
    chosen, but not to their weights."""
    moe_bias_update_rate: NonNegative = 1e-3
    """After each step, `model.moe_expert_bias` moves by this much: up for the experts below the mean load, and down for
    those above it."""

    chunk_size: Count = 64
    """RETRO: the number of tokens in a chunk. `train.seq_length` must be two or more whole chunks."""
    turn_off_rop: bool = False
    """RETRO: use no RoPE in the encoder and in chunked cross-attention."""
    version: Literal[1, 2] = 1
    """RETRO: 1 has NeMo's positions, and 2 has the paper's, which the presets use. RoPE acts on the first 32 features
    of a head. With chunks of m tokens, a neighbour's token j has position j, and a chunk's tokens have 0 to m - 1. In
    chunked cross-attention, the query at t has position (t + 1) mod m. The key has j in version 1, and j - (m - 1) in
    version 2."""
    dec_cross_attention: list[Natural] | None = None
    """RETRO: the retrieval layers, numbered from 0. You can also mark them in `model.layer_type`. The default is every
    third layer from layer 5, or the middle one in a model of fewer than six layers."""
    enc_num_layers: Count = 2
    """RETRO: the number of layers in the encoder of the neighbours."""
    enc_cross_attention: list[Natural] | None = None
    """RETRO: the encoder's layers that attend to the text, numbered from 0. The default is `[0]`."""

    # From here on, the keys choose only how the function is computed.
    use_flash_attention: bool = True
    """Use a fused attention kernel, such as FlashAttention (docs/kernels.md). `false` materialises the attention
    logits, and takes the softmax in fp32."""
    apply_query_key_layer_scaling: bool = False
    """Guards unfused attention against fp16 overflow: the QK matmul is divided by the layer's number, counted from 1,
    and multiplied back in fp32."""
    layer_number_offset: Natural = 0
    """Is added to the layer's number in `model.apply_query_key_layer_scaling`."""
    activations_checkpoint_granularity: Literal["pointwise", "selective", "full"] | None = None
    """Activation checkpointing, also called recomputation or gradient checkpointing. `full` recomputes whole layers in
    the backward pass, and `selective` only the core attention. `pointwise` has the compiler recompute norms,
    activations and the like, but no matmul or collective. Dropout masks stay the same."""
    activations_checkpoint_method: Literal["uniform", "block"] | None = None
    """With `full` activation checkpointing, `uniform` (the default) recomputes all layers in groups. `block` recomputes
    only the first layers of each pipeline stage."""
    activations_checkpoint_num_layers: Count | None = None
    """The number of layers in a `uniform` group, or the number that `block` recomputes. The default is 1."""
    bias_activation_fusion: bool = True
    """`false` keeps the MLP's bias and activation out of `train.compile`."""
    bias_dropout_add_fusion: bool = True
    """`false` keeps dropout out of `train.compile`, so that it is not fused with the bias and the residual addition."""
    masked_softmax_fusion: bool = True
    """`false` keeps the mask and softmax of unfused attention out of `train.compile`."""
    persist_layer_norm: bool = False
    """Use Apex's persistent layer norm, where it supports the size. A run needs `train.kernels=apex` for it."""
    onnx_safe: bool = False
    """Use only plain operators, so that `torch.onnx.export` accepts the decoder. It does not work with MoE."""
    megatron_legacy: bool = False
    """For `get_decoder_model` only: `load_state_dict` expects a fused QKV weight to hold all queries, then all keys,
    then all values."""
    embedding_split: EmbeddingSplit = "vocab"
    """What a tensor-parallel rank holds of the word embedding and the output layer: some rows (`vocab`), some columns
    (`hidden`), or everything (`replicated`). `hidden` needs `parallel.tensor` to divide the hidden size."""
    make_vocab_size_divisible_by: Count = 128
    """Pads each rank's share of the vocabulary to a multiple of this, for speed. The padding gets no probability, and
    is not saved."""
    precision: Literal[32, 16, "32", "16", "16-mixed", "bf16", "bf16-mixed"] | None = None
    """For `get_decoder_model`, in NeMo's spelling. The default is that of its `ModelParallelConfig`. A run uses
    `train.precision`."""
    sequence_parallel: bool | None = None
    """For `get_decoder_model`, where it must agree with the `ModelParallelConfig`. A run uses `parallel.sequence`."""
    parent_model_type: Literal["encoder_or_decoder", "encoder_and_decoder"] = "encoder_or_decoder"
    """Accepted for NeMo's configs. `encoder_and_decoder` is refused with pipeline parallelism."""
    hidden_steps: Literal[-1] = -1
    """Accepted for NeMo's configs, with this value only."""
