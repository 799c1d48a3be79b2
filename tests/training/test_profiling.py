import gzip
import json

import pytest
import torch

from shardwright.errors import UserError
from shardwright.launch.checks import check
from shardwright.training.profiling import profiled
from tests.support import small_config


def events_in(path):
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


@pytest.mark.parametrize(("profile", "steps"), [(None, []), (2, [2]), ("2-3", [2, 3])])
def test_each_named_step_gets_a_trace_of_its_own_work(profile, steps, tmp_path):
    for step in (1, 2, 3, 4):
        with profiled(profile, step, tmp_path, rank=5):
            torch.ones(step, step).mm(torch.ones(step, step))
    paths = sorted(tmp_path.glob("profile/*"))
    assert [path.name for path in paths] == [f"step_{step:08}_rank_5.json.gz" for step in steps]
    for step, path in zip(steps, paths, strict=True):
        events = events_in(path)
        assert [event["args"]["Input Dims"][0] for event in events if event["name"] == "aten::mm"] == [[step, step]]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"steps": 10}, "lies past the last step, which is 10"),
        ({"stop_at": 9}, "which is 9"),
        ({"skip_steps": ["9-12"]}, "passes over"),
    ],
)
def test_steps_that_would_not_be_profiled_are_refused(train, message):
    with pytest.raises(UserError, match=message):
        check(small_config(train=train | {"profile": "10-11"}))


def test_a_run_writes_a_trace_of_each_chosen_step_and_rank(train, tmp_path):
    train("run", "train.profile=2-3", "parallel.data=2")
    names = [f"step_0000000{step}_rank_{rank}.json.gz" for step in (2, 3) for rank in (0, 1)]
    assert sorted(path.name for path in (tmp_path / "run/profile").iterdir()) == names
