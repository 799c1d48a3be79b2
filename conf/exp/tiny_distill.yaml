# @package _global_
# A model of a quarter of the size of `+exp=tiny`, which must have run: pruned from it, and then distilled.
recipe: prune
init_from: ./runs/tiny

model:
  num_layers: 3
  hidden_size: 64
  ffn_hidden_size: 160
  num_attention_heads: 2
  num_query_groups: 1
train:
  steps: 300
  global_batch_size: 8
  seq_length: 128
optim:
  lr: 4e-3
  warmup_steps: 10
