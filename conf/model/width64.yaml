# A size of +exp=scaling.
defaults:
  - llama
  - _self_

num_layers: 2
hidden_size: 64
ffn_hidden_size: 192
num_attention_heads: 4
share_embeddings_and_output_weights: false
