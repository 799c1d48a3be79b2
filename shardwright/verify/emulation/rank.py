"""A rank's work with values on the mock GPU."""

from collections.abc import Callable
from typing import Any

from shardwright.errors import UserError
from shardwright.parallel.world import World
from shardwright.verify.emulation.interpreter import interpreting
from shardwright.verify.emulation.library import LibraryKernels
from shardwright.verify.mock.driver import Driver, describe_failure, folding_constants_on_the_host, is_refusal


def emulated(world: World, work: Callable[..., Any], *args: Any) -> Any:
    """Return `work(world, *args)`, for which nothing may be on the device yet."""
    try:
        with folding_constants_on_the_host(), interpreting(), LibraryKernels(Driver()).computing():
            return work(world, *args)
    except Exception as error:
        raise UserError(
            "the emulated step has crashed. " * (not is_refusal(error)) + describe_failure(error)
        ) from error
