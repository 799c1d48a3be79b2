"""What the benchmarks share. Linux only."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path


def peak_megabytes() -> float:
    """Return this process's largest resident set so far, its imports included."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def machine(*packages: str) -> str:
    """Describe the processor, and the versions of Python and of these packages."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else platform.machine()
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{len(os.sched_getaffinity(0))} cores of {processor}; Python {platform.python_version()}, {versions}"
