"""Where a source stands, through changes of the blend, the sequence length and the seed."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.order import Cursor, counts, permute, pick


def starts(cursor, count):
    return [cursor.after(n).start for n in range(count)]


@given(st.integers(1, 1500), st.integers(1, 9), st.integers(0, 8), st.integers(0, 3))
def test_each_epoch_has_each_sample_once(samples, length, rest, epoch):
    cursor = Cursor(samples * length + 1 + rest % length, length, 7, 0, epoch)
    assert sorted(starts(cursor, samples)) == list(range(0, samples * length, length))
    assert cursor.after(2 * samples).epochs == epoch + 2


def test_the_order_of_stored_runs_never_changes():
    assert starts(Cursor(10**12, 4096, 0, 0), 2) == [83697405952, 778070740992]
    first = Cursor(10**9, 128, seed=3, stream=2, epoch=1, has_pools=False)
    assert starts(first, 9) == [128 * permute(turn, (10**9 - 1) // 128, (3, 2, 1)) for turn in range(9)]


def test_any_stretch_of_samples_comes_from_all_over_the_source():
    found = np.array(starts(Cursor(10**11, 4096, 0, 0, turn=10**7), 4000))
    assert np.histogram(found, 10, (0, 10**11))[0] == pytest.approx([400] * 10, rel=0.2)
    assert len(set(found // 4096 // 64)) > 3000  # and from other blocks


@given(
    st.integers(300, 900), st.lists(st.tuples(st.integers(1, 32), st.integers(0, 2), st.integers(1, 90)), max_size=3)
)
def test_no_label_repeats_within_an_epoch_whatever_the_lengths_and_seeds(samples, stages):
    cursor, seen = Cursor(4 * samples + 1, 4, 0, 0), Counter()
    for length, seed, count in [(4, 0, 50), *stages]:
        cursor = cursor.adapted(length, seed)
        for position in map(cursor.after, range(count)):
            seen.update((position.epoch, at) for at in range(position.start, position.start + position.seq_length))
            assert position.start + length < position.tokens
        cursor = cursor.after(count)
    assert max(seen.values()) == 1


@pytest.mark.parametrize("length", [8, 16, 64, 128])
def test_another_length_leaves_out_at_most_a_pool(length):
    cursor = Cursor(16 * 4096 + 1, 16, 0, 0).after(1000)
    changed = cursor.adapted(length, seed=1)
    assert changed.epoch == 0
    assert 0 <= changed.epochs - cursor.epochs <= 1 / 32


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 99))
def test_counts_are_those_of_the_picks(weights, samples):
    found = Counter(pick(index, weights)[0] for index in range(samples))
    assert counts(samples, weights) == [found[source] for source in range(len(weights))]


def source(name, weight):
    return Source(name, name, name, [[0, 10**6]], weight, rules=2)


def test_each_source_goes_on_where_it_stood_also_after_a_rest():
    stages = [{"a": 3, "b": 1}, {"c": 1, "b": 5, "a": 1}, {"c": 1}, {"a": 2, "b": 1}]
    blend, read = Blend([], []), {name: [] for name in "abc"}
    for number, weights in enumerate(stages):
        blend = blend.continued(70 * number, [source(name, weight) for name, weight in weights.items()], 16, seed=0)
        for chosen, count in (pick(index, [*weights.values()]) for index in range(70)):
            read[blend.sources[chosen].name].append(blend.cursors[chosen].after(count).start)
    for stream, name in enumerate("abc"):
        assert read[name] == starts(Cursor(10**6, 16, 0, stream), len(read[name]))
