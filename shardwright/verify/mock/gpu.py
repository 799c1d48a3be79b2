"""Building the mock driver, and calling a function in a process that has it in the place of CUDA's libraries.

The mock, and all that the compiler has tuned on it, lie in a temporary folder that only those processes know of.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import shardwright
from shardwright.devices import SHARED_MEMORY, Device
from shardwright.errors import UserError

CHECKOUT_TORCH = Path(shardwright.__file__).parents[1] / ".cuda"  # `make cuda-torch` fills this folder.
_LIBRARY = "torch/lib/libtorch_cuda.so"
# The stubs of these functions count as a kernel launch.
_LAUNCHES = re.compile(
    r"(__)?cu(da)?Launch(Cooperative)?Kernel.*|cublas.?([gG]em[mv]|[dD]ot|trsm).*|cublasLtMatmul|cudnnBackendExecute"
)


class Crash(Exception):
    """The process ended without a result. The message is the end of what it printed."""


@dataclass(frozen=True)
class Mock:
    """A mock driver that has been built, and the torch that runs on it."""

    folder: Path
    packages: Path  # the folder that holds the CUDA build of torch

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` in a new process that has the mock, and return its result."""
        request = self.folder / "request"
        result = self.folder / "result"
        request.write_bytes(pickle.dumps((function, args)))
        result.unlink(missing_ok=True)
        command = [sys.executable, "-P", "-X", "faulthandler", "-m", __name__, str(request), str(result)]
        done = subprocess.run(command, env=self.environment(), capture_output=True, text=True, errors="replace")
        if not result.exists():
            raise Crash(f"its process ended with status {done.returncode}:\n{done.stderr[-4000:]}".strip())
        return pickle.loads(result.read_bytes())

    def environment(self) -> dict[str, str]:
        """Return the environment variables with which a process loads the mock in the place of CUDA."""
        # A cache that is shared by its address would take the mock's tuning to real runs.
        inherited = {key: value for key, value in os.environ.items() if not re.match("TORCHINDUCTOR_.*CACHE", key)}
        python_path = list(map(os.path.abspath, sys.path))
        if self.packages == CHECKOUT_TORCH:
            python_path.insert(0, str(self.packages))
        return inherited | {
            "PYTHONPATH": os.pathsep.join(python_path),
            "LD_PRELOAD": str(self.folder / "libcuda.so.1"),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")])),
            "TRITON_LIBCUDA_PATH": str(self.folder),
            "CUDA_VISIBLE_DEVICES": "0",
            "PYTORCH_ALLOC_CONF": "backend:native",  # The mock cannot map memory, as expandable segments do.
            "PYTORCH_CUDA_ALLOC_CONF": "backend:native",
            "TMPDIR": str(self.folder),
            "TRITON_CACHE_DIR": str(self.folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }


@contextmanager
def mock_gpu(name: str, device: Device) -> Iterator[Mock]:
    """Build a mock of `device` in a temporary folder, which lasts as long as the context."""
    packages = _cuda_torch()
    compiler = os.environ.get("CC", "gcc")
    if not all(map(shutil.which, (compiler, "nm"))):
        raise UserError(
            f"the mock GPU needs a C compiler and binutils, and finds no `{compiler}` or no `nm`. Install them with "
            "`apt-get install gcc`, load a compiler module, or name another compiler in CC."
        )
    with tempfile.TemporaryDirectory(prefix="shardwright-mock-") as folder:
        _build(Path(folder), packages, compiler, name, device)
        yield Mock(Path(folder), packages)


def _cuda_torch() -> Path:
    """Find the folder with a CUDA build of torch. The interpreter's own comes first, since the job would run that."""
    candidates = [CHECKOUT_TORCH]
    installed = find_spec("torch")
    if installed and installed.origin:
        candidates.insert(0, Path(installed.origin).parents[1])
    for packages in candidates:
        if (packages / _LIBRARY).exists():
            return packages
    raise UserError(
        "the mock GPU needs a CUDA build of torch, and this one is for the CPU. It installs without a GPU: run "
        "`make cuda-torch` in a clone, or use the Python environment that your job will use."
    )


def _build(folder: Path, packages: Path, compiler: str, name: str, device: Device) -> None:
    """Compile driver.c to `folder`/libcuda.so.1, with a stub for every other function of CUDA's libraries."""
    libraries = dict(re.findall(r"lib(cudart|cublas|cublasLt)\.so\S* => (/.*) \(", _output("ldd", packages / _LIBRARY)))
    triton = packages / "triton/backends/nvidia/include"
    if len(libraries) < 3 or not triton.is_dir():
        raise UserError(f"the torch in {packages} lacks Triton or CUDA's libraries. Install it again with pip.")
    runtime = Path(libraries["cudart"]).resolve().parents[1] / "include"
    names = {
        *re.findall(r" T ((?:__cuda|cuda|cublas)\w+)", _output("nm", "-D", *libraries.values())),
        *re.findall(r"\bcu[A-Z]\w+", (triton / "cuda.h").read_text()),
        *(f"cudnnBackend{action}" for action in ("SetAttribute", "Finalize", "Execute", "DestroyDescriptor")),
        *("cudnnGetStream", "cudnnSetStream", "cudnnDestroy"),
    }
    (folder / "stubs.c").write_text("\n".join(["int mock_launch_kernel(void);", *map(_stub, sorted(names))]))
    macros = {
        "NAME": f'"mock {name.upper()}"',
        "MAJOR": device.capability[0],
        "MINOR": device.capability[1],
        "SHARED": SHARED_MEMORY[device.capability],
        "MEMORY": f"{device.memory << 30}L",
        "CUDA_RELEASE": re.findall(r"#define CUDART_VERSION +(\d+)", (runtime / "cuda_runtime_api.h").read_text())[0],
    }
    _output(
        *(compiler, "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{runtime}", f"-I{triton}"),
        *(f"-D{macro}={value}" for macro, value in macros.items()),
        *(Path(__file__).with_name("driver.c"), folder / "stubs.c", "-ldl", "-o", folder / "libcuda.so.1"),
    )
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _stub(function: str) -> str:
    """Return the C source of a function that only succeeds. A definition in driver.c takes its place."""
    result = "mock_launch_kernel()" if _LAUNCHES.fullmatch(function) else "0"
    return f"__attribute__((weak)) int {function}() {{ return {result}; }}"


def _output(*command: str | Path) -> str:
    """Run a build command, and return what it prints."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"the mock driver cannot be built, because `{command[0]}` failed:\n{done.stderr[-2000:]}")
    return done.stdout


if __name__ == "__main__":
    _function, _args = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps(_function(*_args)))
    os._exit(0)  # At a normal exit, CUDA's libraries would tidy up a device that is not there.
