"""Running one rank's work on the mock GPU, with real values."""

from collections.abc import Callable
from typing import Any

from shardwright.errors import UserError
from shardwright.parallel.world import World
from shardwright.verify.emulation.interpreter import interpreting
from shardwright.verify.emulation.library import LibraryKernels
from shardwright.verify.mock.driver import Driver, folding_constants_on_the_host
from shardwright.verify.mock.failures import describe_failure, is_refusal
from shardwright.verify.mock.tuning import without_triton_tuning


def emulated(world: World, work: Callable[..., Any], *args: Any) -> Any:
    """Call `work(world, *args)` under the emulation. No tensor may be on the device before this call."""
    try:
        with (
            folding_constants_on_the_host(),
            interpreting(),
            without_triton_tuning(),
            LibraryKernels(Driver()).computing(),
        ):
            return work(world, *args)
    except Exception as error:
        message = describe_failure(error)
        raise UserError(message if is_refusal(error) else f"the emulated step has crashed. {message}") from error
