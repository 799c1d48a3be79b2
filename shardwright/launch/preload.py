"""Importing this module imports all that a rank needs, and hides those objects from the garbage collector.

They are half a million, and are never freed. Walking them in each collection would take almost as long as the imports
themselves, and would make a forked rank copy the memory that they lie in.
"""

import atexit
import gc
from importlib import import_module

gc.disable()
try:
    import_module("shardwright.launch.build_trainer")
    import_module("shardwright.training.restarts")
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton lists on stderr its objects that outlive the interpreter.
finally:
    gc.enable()
