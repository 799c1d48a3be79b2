# @package _global_
# A sweep over widths for a scaling law, with rates that muP carries from one width to the others:
#   shardwright train -m +exp=scaling model=width32,width48,width64,width96
defaults:
  - override /model: width64

train:
  steps: 600
  global_batch_size: 8
  seq_length: 64
optim:
  lr: 6e-3
  mup_base_width: 64
  warmup_steps: 30
