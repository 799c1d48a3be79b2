"""Sharing a machine's cores with other programs."""

import os


def spin_briefly() -> None:
    """Make idle OpenMP threads sleep soon. Call this before importing torch: OpenMP reads the setting once.

    An OpenMP thread spins 300,000 times for its peers before it sleeps. If another program has one of the cores, each
    small operation then waits out that program's time slice.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
