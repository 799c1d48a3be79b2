from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.conf.schema import OptimConfig
from shardwright.optim.schedule import Schedule


def rates(steps, **options):
    return [Schedule(OptimConfig(lr=2.0, **options), steps).rate(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("options", "after_warm_up"),
    [
        ({"schedule": "cosine"}, [1.736396, 1.1, 0.463604, 0.2]),
        ({"schedule": "linear"}, [1.55, 1.1, 0.65, 0.2]),
        ({"schedule": "linear", "min_lr_ratio": 0}, [1.5, 1, 0.5, 0]),
        ({"schedule": "constant"}, [2, 2, 2, 2]),
        ({"schedule": "wsd", "decay_fraction": 1 / 3}, [2, 2, 1.1, 0.2]),
        ({"schedule": "wsd", "decay_fraction": 1}, [1.55, 1.1, 0.65, 0.2]),
        ({"schedule": "wsd", "decay_fraction": 0}, [2, 2, 2, 2]),
    ],
)
def test_a_schedule_warms_up_and_ends_at_its_floor(options, after_warm_up):
    assert rates(6, warmup_steps=2, **options) == pytest.approx([1, 2, *after_warm_up])


def test_a_run_may_end_within_its_warm_up():
    assert rates(2, warmup_steps=8) == [0.25, 0.5]


optims = st.builds(
    OptimConfig,
    lr=st.sampled_from([1.0, 2.0]),
    schedule=st.sampled_from(["cosine", "linear", "constant", "wsd"]),
    warmup_steps=st.sampled_from([50, 400]),
    min_lr_ratio=st.sampled_from([0, 0.1]),
)


@given(st.lists(st.tuples(optims, st.integers(300, 900), st.floats(0.05, 1)), min_size=2, max_size=4))
def test_the_rate_never_jumps_however_often_the_schedule_changes(stages):
    schedule, step, found = None, 0, [0]
    for optim, more, share in stages:
        optim = replace(optim, lr=max(optim.lr, schedule.optim.lr if schedule else 0))
        schedule = schedule.continued(step, Schedule(optim, step + more)) if schedule else Schedule(optim, more)
        assert schedule.continued(step + 1, Schedule(optim, step + more)) == schedule
        assert schedule.describe(0, step + more)
        if optim.schedule != "constant" and optim.warmup_steps < schedule.steps:
            assert schedule.rate(schedule.steps) == pytest.approx(optim.lr * optim.min_lr_ratio)
        found += [schedule.rate(later_step) for later_step in range(step + 1, step + round(more * share) + 1)]
        step = len(found) - 1
    assert 0 <= min(found) <= max(found) <= 2 + 1e-9
    assert max(abs(a - b) for a, b in pairwise(found)) < 2 / 25


def test_a_description_has_only_the_steps_that_are_asked_for():
    schedule = Schedule(OptimConfig(lr=2.0, schedule="linear", warmup_steps=4, min_lr_ratio=0.5), 14, None, 100, 1.0)
    assert schedule.describe(100, 102) == "warms up from 1 to 1.5 at step 102"
    assert schedule.describe(109, 120) == "decays linearly from 1.5 at step 109 to 1 at 114, stays at 1 until step 120"
    assert schedule.describe(120, 130) == "stays at 1 until step 130"


def test_a_curve_that_has_ended_is_reached_without_a_jump():
    optim = OptimConfig(lr=2.0, schedule="linear", min_lr_ratio=0)
    shortened = Schedule(optim, 100).continued(50, Schedule(optim, 40))
    assert [shortened.rate(step) for step in (51, 100, 150, 200)] == pytest.approx([0.99, 0.5, 0, 0])


def test_a_lower_peak_acts_at_once_and_a_longer_stable_phase_changes_nothing():
    first = Schedule(OptimConfig(lr=2.0, schedule="wsd"), 100)
    assert first.continued(50, Schedule(replace(first.optim, lr=0.5), 100)).rate(51) == 0.5
    assert first.continued(50, Schedule(first.optim, 200)) == Schedule(first.optim, 200)
