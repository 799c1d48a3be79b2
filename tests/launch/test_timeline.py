"""A step's modelled time from its kernels, collectives and waits, and what a rehearsal says of it."""

import pytest

from shardwright.verify.rehearsal.printing import speed_lines
from shardwright.verify.rehearsal.timeline import Cost, HostWait, Launch, Record, StreamWait, Transfer, price_of
from tests.launch.test_plan import H100S
from tests.support import small_config


def kernel(seconds, stream=None):
    return Launch("matmul", "mm", stream, Cost(launches=1, seconds=seconds))


def collective(name, seconds, stream=None, link="data"):
    return Transfer(name, stream, link, name, Cost(launches=1, seconds=seconds))


def wait(event, stream=None):
    return StreamWait(stream, event)


@pytest.mark.parametrize(
    ("entries", "seconds", "hidden"),
    [
        ([kernel(1), collective("a", 4), wait("a"), kernel(3)], 8, 0),
        ([kernel(1), collective("a", 4), kernel(3), wait("a"), kernel(1)], 6, 0.75),
        ([collective("a", 2), kernel(3), wait("a")], 3, 1),
        ([collective("a", 2), collective("b", 2), kernel(3), wait("b")], 4, 0.75),
        ([collective("a", 2), collective("b", 2, link="tensor"), kernel(3), wait("b")], 3, 1),
        ([kernel(1), collective("a", 4)], 5, 0),
        # As in FSDP2: another stream waits for the collective, and the kernels wait for that stream only later.
        ([collective("a", 4, 7), wait("a", 7), Record(7, "e"), kernel(3), wait("e"), kernel(1)], 5, 0.75),
        ([kernel(2, stream=7), kernel(3), collective("a", 1)], 6, 0),
    ],
)
def test_compute_hides_a_collective_until_a_stream_waits_for_it(entries, seconds, hidden):
    price = price_of(entries, 0)
    assert (price.seconds, price.hidden_share) == (seconds, hidden)


def test_each_kind_of_collective_has_its_own_exposed_time():
    costs = price_of([collective("a", 2), kernel(3), wait("a"), collective("b", 5), wait("b")], 0).costs
    assert (costs["collective", "a"].exposed, costs["collective", "b"].exposed) == (0, 5)


def test_a_collective_that_lies_behind_another_is_not_hidden_by_compute():
    entries = [collective("slow", 9, link="other"), collective("a", 2), wait("a"), kernel(1), wait("slow")]
    assert price_of(entries, 0).costs["collective", "a"].exposed == 2


def test_the_host_runs_ahead_unless_it_waits_for_the_gpu():
    long, short = kernel(10), [kernel(0.5)] * 4
    assert price_of([long, *short], 1)[1:] == (0, 12, 5, 13)
    assert price_of([long, HostWait(None), *short], 1)[1:] == (1, 12, 5, 15.5)


def test_a_long_step_follows_from_two_short_ones():
    one, two, five = (price_of([*[kernel(3)] * count, collective("a", 2)], 0.5) for count in (1, 2, 5))
    assert one.extrapolated(two, 4) == five


def said(host_per_launch, *stages):
    config = small_config(parallel={"pipeline": len(stages)}, train={"compile": True})  # 4 micro-batches of 32 tokens
    prices = [price_of([kernel(seconds / 100)] * 100, host_per_launch) for seconds in stages]
    return "\n".join(speed_lines(config, H100S, prices))


def test_the_speed_is_labelled_and_counts_the_pipelines_bubble():
    assert "modelled, not measured: 128 tokens/s a GPU, 1,000 ms a step" in said(0, 1)
    assert "modelled, not measured: 28 tokens/s a GPU, 2,250 ms a step" in said(0, 1, 2)
    assert "stage 1, the slowest" in said(0, 1, 2)


def test_it_warns_only_of_a_host_that_would_hold_the_gpu_up():
    assert "Warning" not in said(0.009, 1)
    assert "the host would hold the GPU up" in said(0.02, 1)
    assert "2,010 ms" in said(0.02, 1)
