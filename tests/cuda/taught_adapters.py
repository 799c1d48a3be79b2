"""A plugin whose recipe is both LoRA and distillation, so that one emulated run checks the kernels of both."""

from shardwright.recipes.distill import Distill
from shardwright.recipes.lora import Lora
from shardwright.registry import RECIPES


@RECIPES.register("taught_adapters")
class TaughtAdapters(Lora, Distill):
    pass
