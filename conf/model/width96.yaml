# A size of +exp=scaling.
defaults:
  - llama
  - _self_

num_layers: 2
hidden_size: 96
ffn_hidden_size: 288
num_attention_heads: 6
share_embeddings_and_output_weights: false
