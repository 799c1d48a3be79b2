# The shape of Qwen3.5-9B's text model: three layers of Gated DeltaNet, and then one of gated attention.
defaults:
  - hybrid
  - _self_

num_layers: 32
hidden_size: 4096
ffn_hidden_size: 12288
layer_pattern:
  - attention: gated_delta_net
    options: {num_key_heads: 16, num_value_heads: 32, key_head_dim: 128, value_head_dim: 128}
    repeat: 3
  - attention: gqa
num_attention_heads: 16
num_query_groups: 4
kv_channels: 256
rotary_base: 10000000
share_embeddings_and_output_weights: false
vocab_size: 248320
