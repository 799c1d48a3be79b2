"""What the process that ranks are forked from imports, so that no rank does."""

import atexit
import gc
from importlib import import_module

gc.disable()
for name in ("hypothesis", "shardwright.launch.build_trainer", "shardwright.training.restarts", "tests.observe"):
    import_module(name)
gc.freeze()  # or a rank's first full collection would walk, and so copy, all of this
atexit.register(gc.unfreeze)  # or Triton lists what outlives the interpreter
gc.enable()
