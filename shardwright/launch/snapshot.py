"""Copying this package and a run's plugins into the run folder, so that a job runs the code that was submitted."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import shardwright

CODE = "code"  # This folder of a run holds the copy. Python runs it as a program.
_MAIN = '''"""Written by shardwright. It runs a task of the job, and its children, with the package beside it."""

import os
import sys

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
os.environ["PYTHONSAFEPATH"] = "1"  # or a child would look in the working folder first, which may be the checkout

if __name__ == "__main__":
    from shardwright.launch.job import main

    main()
'''


def snapshot(run: Path, plugins: Iterable[str] = ()) -> None:
    """Copy the code, in place of an earlier copy. The run must have no job in the queue, which might use that one."""
    code = run / CODE
    if (code / "__main__.py").exists() and (code / "shardwright").is_dir():
        shutil.rmtree(code)
    code.mkdir()  # This fails if the user has a folder of that name.
    (code / "__main__.py").write_text(_MAIN)
    ignored = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(Path(shardwright.__file__).parent, code / "shardwright", ignore=ignored)
    for name in {plugin.partition(".")[0] for plugin in plugins} - {"shardwright"}:
        path = _location_of(sys.modules[name])
        is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
        if not is_installed:  # The job's Python has its own copy of an installed package.
            _copy_python(path, code / path.name)


def _location_of(module: ModuleType) -> Path:
    """Return a package's folder, or a plain module's file."""
    locations = getattr(module, "__path__", [module.__file__])
    return Path(next(iter(locations), "")).absolute()


def _copy_python(path: Path, copy: Path) -> None:
    """Copy Python files and their folders. All else is linked, since data may lie beside a plugin."""
    is_run_folder = path.is_dir() and (path / CODE / "__main__.py").exists()
    if path.is_dir() and not is_run_folder and any(path.rglob("*.py")):
        copy.mkdir()
        for child in path.glob("[!.]*"):
            if child.name != "__pycache__":
                _copy_python(child, copy / child.name)
    elif path.suffix == ".py":
        shutil.copy(path, copy)
    else:
        copy.symlink_to(path)
