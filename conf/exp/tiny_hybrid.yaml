# @package _global_
# `tiny` with linear attention in three of its four layers.
defaults:
  - tiny
  - override /model: tiny_hybrid
