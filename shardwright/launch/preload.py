"""Importing this imports all that a rank needs, and hides it from the garbage collector.

That is half a million objects, which stay. Walking them again and again would take almost as long as the imports
themselves. A forked rank would also copy the memory of each.
"""

import atexit
import gc
from importlib import import_module

gc.disable()
try:
    import_module("shardwright.launch.build_trainer")
    import_module("shardwright.training.campaign")
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton lists on stderr each object of its own that outlives the interpreter
finally:
    gc.enable()
