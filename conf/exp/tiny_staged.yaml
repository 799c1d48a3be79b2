# @package _global_
# The tiny model in three stages: a batch size that ramps up, then longer sequences, then a decay to zero.
defaults:
  - override /model: tiny

train:
  global_batch_size: 8
  ramp_batch_size: 4
  ramp_steps: 50
  seq_length: 64
optim:
  lr: 2e-3
  warmup_steps: 50
  schedule: constant
stages:
  - name: pretrain
    tokens: 300e3
  - name: long context
    steps: 150
    train: {seq_length: 256, global_batch_size: 4}
    model: {rotary_base: 50000}
  - name: anneal
    steps: 100
    optim: {schedule: linear, min_lr_ratio: 0}
eval:
  every: 200
checkpoint:
  every: 200
