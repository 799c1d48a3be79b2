"""One holder at a time, on a real S3 server."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwright.errors import UserError
from shardwright.store.lease import Lease, now
from tests.support import wait_until

pytestmark = pytest.mark.s3


def test_of_several_that_try_at_once_exactly_one_gets_it(bucket):
    def contend(folder, start, end):
        start.wait()
        try:
            with Lease(folder, seconds=12).held("busy"):
                end.wait()
                return True
        except UserError:
            end.wait()
            return False

    with ThreadPoolExecutor(32) as pool:
        rounds = []
        for number in range(8):
            arguments = bucket.path / f"lease{number}", threading.Barrier(4), threading.Barrier(4, timeout=120)
            rounds.append([pool.submit(contend, *arguments) for _ in range(4)])
        assert [sum(attempt.result() for attempt in attempts) for attempts in rounds] == [1] * 8


def test_a_released_lease_is_free_and_a_silent_holders_only_after_its_own_length(bucket):
    folder = bucket.path / "lease"
    with Lease(folder, seconds=3600).held("busy"):
        pass
    (entry,) = folder.iterdir()
    assert json.loads(entry.read_bytes())["seconds"] == 0

    (folder / "000000000009-dead").write_bytes(b'{"host": "far", "seconds": 2}')
    began = now()
    with Lease(folder, seconds=0.5).held("busy"):
        assert now() - began >= 2


def test_a_holder_that_was_frozen_finds_out_even_if_its_successor_has_left(bucket, monkeypatch):
    folder, tenures, is_frozen, thaw = bucket.path / "lease", [], threading.Event(), threading.Event()

    def note(tenure):
        tenures.append(tenure)
        if len(tenures) == 2:
            is_frozen.set()
            thaw.wait()

    with Lease(folder, seconds=1, on_change=note).held("busy"):
        is_frozen.wait()
        with Lease(folder, seconds=1).held("busy"):
            assert now() > tenures[-1].safe_until
            time.sleep(0.5)
        thaw.set()
        wait_until(lambda: len(tenures) == 3)
    assert tenures[2].is_lost
