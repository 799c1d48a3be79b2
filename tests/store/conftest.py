import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from shardwright.store.url_path import path_of
from tests.support import SMALL_RUN


def with_variables(variables, function, world):
    """Ranks are forked from a process that started before the server."""
    os.environ.update(variables)
    if function:
        function(world)


class Bucket:
    """A test's own folder in the server's bucket."""

    def __init__(self, url, server, train, tamper):
        self.url, self.path, self.server = url, path_of(url), server
        self._train, self._tamper = train, tamper

    def train(self, name, *overrides, tampered=None, settings=SMALL_RUN, **options):
        """Train in the bucket. The result has the run's whole log."""
        self._tamper(partial(with_variables, self.server.variables, tampered))
        result = self._train(name, *overrides, f"run.dir={self.url}/{name}", settings=settings, **options)
        log = self.path / name / "train.log"
        return result._replace(out=result.out + log.read_bytes().decode()) if options.get("ok", True) else result

    def download(self, name):
        folder = Path(f"{name}-downloaded")
        shutil.rmtree(folder, ignore_errors=True)
        self.server.client.get(f"{self.url}/{name}/", f"{folder}/", recursive=True)
        return folder


@pytest.fixture
def bucket(s3_server, train, tamper, monkeypatch, tmp_path):
    import s3fs

    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    tamper(partial(with_variables, s3_server.variables, None))
    return Bucket(f"s3://bucket/{tmp_path.name}", s3_server, train, tamper)
