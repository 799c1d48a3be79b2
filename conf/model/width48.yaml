# A size of +exp=scaling.
defaults:
  - llama
  - _self_

num_layers: 2
hidden_size: 48
ffn_hidden_size: 144
num_attention_heads: 3
share_embeddings_and_output_weights: false
