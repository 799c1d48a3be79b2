import pytest

from shardwright.devices import DEVICES
from shardwright.verify.mock.gpu import mock_gpu


@pytest.fixture(autouse=True)
def _less_to_compile(monkeypatch):
    """The mock times all candidates for a reduction alike, so one will do."""
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_FILTER_REDUCTION_CONFIGS", "1")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")


@pytest.fixture(scope="session")
def h100():
    with mock_gpu("h100", DEVICES["h100"]) as mock:
        yield mock
