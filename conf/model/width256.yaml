# A size of +exp=scaling.
defaults:
  - llama
  - _self_

num_layers: 2
hidden_size: 256
ffn_hidden_size: 768
num_attention_heads: 16
share_embeddings_and_output_weights: false
