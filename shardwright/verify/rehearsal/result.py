"""What the rehearsal of one rank finds. Nothing here imports torch."""

from typing import NamedTuple

from shardwright.verify.rehearsal.timeline import Price


class Rehearsed(NamedTuple):
    """The figures of a rank whose steps have run."""

    torch: str  # its version
    kernels: str  # their description
    peak: int  # bytes in tensors, from building the model to evaluating it
    price: Price
    graphs: int  # the number that the first step compiles
    recompiles: int  # the number that later steps compile
    faults: list[str]  # mistakes that would stall a step without crashing it


class Failed(NamedTuple):
    """Why a rank's steps have not run."""

    cause: str
    is_refusal: bool  # The cause names its own fix, so no fallback is tried.
