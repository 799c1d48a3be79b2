import gc
import sys

from shardwright.launch.watchdog import _main_stack


def test_no_garbage_is_collected_while_the_main_threads_frames_are_read():
    callers, threshold = [], gc.get_threshold()

    def note(*_):
        callers.append(sys._getframe(1).f_code.co_name)

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        stacks = [_main_stack() for _ in range(3)]
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(note)
    assert stacks[0] and callers and gc.isenabled()
    assert "walk_stack" not in callers
