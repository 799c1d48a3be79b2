import atexit
import gc
import json
import os
import shutil
import signal
import sys
from functools import partial

import pytest
import torch
from hydra._internal.hydra import Hydra
from hypothesis import HealthCheck, settings

from benchmarks.s3_server import Server
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.launch import command, run
from shardwright.launch.local import warm_up
from shardwright.launch.run import plan_start
from tests.support import ROOT, SMALL_RUN, Result, make_documents, pretrain_after, wait_until

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # as a launch sets it, which is too late for the warm process
# Only a test that starts a server has S3 credentials. Without any, botocore must not go on to ask a metadata service.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_SHARED_CREDENTIALS_FILE=os.devnull, AWS_CONFIG_FILE=os.devnull)
# Every rank and command would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="of the tests with the marker gpu")


def pytest_configure(config):
    if config.getoption("device") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("CXX", str(ROOT / "tests/quick-g++"))
        # Or each rank that compiles starts interpreters of its own: for a pool, and to try each instruction set.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
    elif config.getoption("markexpr") != "gpu":
        raise pytest.UsageError("--device=cuda is for `-m gpu` alone; the other tests fork their ranks")
    elif not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} sees no GPU. `make test-gpu DEVICE=cpu` runs these tests through on the CPU."
        )


def pytest_collection():
    gc.disable()  # imports leave little garbage, and a full collection of them takes half a second


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


def pytest_collection_finish():
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton lists what outlives the interpreter
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _warm_ranks(tmp_path_factory):
    """Ranks are forked from one process that has imported everything, which saves seconds on each."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # beside GPUs too, where these ranks give the references
        warm_up(["tests.warm"])


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A JSON Lines file of made-up documents."""
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in make_documents(60)))
    return path


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The folder of a small BPE."""
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(make_documents(60), 300).save(folder)
    return folder


@pytest.fixture(scope="session")
def plain_tokenizer(tmp_path_factory):
    """The folder of a BPE that has no room for chat tokens."""
    folder = tmp_path_factory.mktemp("plain")
    train_tokenizer(make_documents(9), 257).save(folder)
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """An S3 server that has the bucket `bucket`."""
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    wait_until(lambda: server.accepts_writes("bucket"))
    yield server
    server.stop()


@pytest.fixture
def call(monkeypatch, capsys, tmp_path):
    """Call a command's `main` in `tmp_path`, without the seconds that a new interpreter costs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Hydra, "get_mode", lambda *_, **__: None)  # it composes the config once more, for `hydra.mode`

    def call(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # Python's default, which a command may have changed
        out, err = capsys.readouterr()
        return Result(1, out, err + code) if isinstance(code, str) else Result(code, out, err)

    return call


@pytest.fixture
def train(call, text, tmp_path):
    """Run `train.py` on a very small model, in the folder `tmp_path / name`. The overrides win over `settings`."""

    def train(name, *overrides, ok=True, settings=SMALL_RUN):
        log = tmp_path / name / "train.log"
        before = len(log.read_text()) if log.exists() else 0
        result = call(command.main, *settings, f"data.path={text}", f"run.dir={name}", *overrides)
        if ok is not None:
            assert (result.code == 0) == ok, result.err
            assert "Traceback" not in result.err
        # The ranks' output goes past `capsys`, but they also log it.
        return result._replace(out=result.out + (log.read_text()[before:] if log.exists() else ""))

    return train


@pytest.fixture
def planned(train, monkeypatch):
    """Plan a run as `train` would, and train nothing. Return the run's `Start`, or else the error message."""

    def planned(name, *overrides, **options):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(command, "launch", lambda config: found.append(plan_start(config, print)))
            result = train(name, *overrides, ok=None, **options)
        assert "Traceback" not in result.err
        return found[0] if found else result.err

    return planned


@pytest.fixture(scope="session")
def _kept_runs():
    return {}


@pytest.fixture
def trained(train, _kept_runs, tmp_path, tmp_path_factory):
    """Copy a finished run that all tests share. So the run must depend on nothing but its overrides."""

    def trained(name, *overrides):
        if overrides not in _kept_runs:
            folder = tmp_path_factory.mktemp("kept")
            train(folder, *overrides)
            _kept_runs[overrides] = folder
        shutil.copytree(_kept_runs[overrides], tmp_path / name)

    return trained


@pytest.fixture
def tamper(monkeypatch):
    """Have `function(world)` called first in each rank of the following runs. None ends that."""

    def tamper(function):
        monkeypatch.setattr(run, "train_rank", partial(pretrain_after, function))

    return tamper
