"""How a run's layers are cut into pipeline stages, against trying every cut."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.models.stages import balanced_cuts, stage_layers
from tests.observe import assert_parity, observe
from tests.support import GPT2, LLAMA, small_config


def busiest(costs, cuts, ranks):
    stages = [sum(costs[start:stop]) for start, stop in pairwise(cuts)]
    return max(sum(stages[rank::ranks]) for rank in range(ranks))


def best_of_all(costs, ranks, virtual):
    inner = combinations(range(1, len(costs)), ranks * virtual - 1)
    return min(busiest(costs, [0, *cuts, len(costs)], ranks) for cuts in inner)


@given(st.integers(2, 3), st.integers(1, 2), st.integers(0, 8), st.integers(0, 80), st.sampled_from([10, 10, 30]))
def test_the_busiest_rank_has_as_little_as_it_can(ranks, virtual, more_layers, loss, every_other_layer):
    costs = [[10, every_other_layer][number % 2] for number in range(ranks * virtual + more_layers)]
    costs[-1] += loss
    cuts = balanced_cuts(tuple(costs), ranks, virtual)
    assert (cuts[0], cuts[-1], len(set(cuts)), sorted(cuts)) == (0, len(costs), ranks * virtual + 1, cuts)
    assert busiest(costs, cuts, ranks) <= best_of_all(costs, ranks, virtual) + every_other_layer - 10


@pytest.mark.parametrize(
    ("layout", "counts"),
    [({"pipeline": 2}, [10, 6]), ({"pipeline": 4}, [5, 5, 5, 1]), ({"pipeline": 2, "virtual_pipeline": 3}, None)],
)
def test_the_loss_of_llama_1b_counts_for_three_and_a_half_layers(layout, counts):
    shape = {"num_layers": 16, "hidden_size": 2048, "ffn_hidden_size": 8192, "vocab_size": 128256}
    shape |= {"num_attention_heads": 32, "num_query_groups": 8}
    found = [len(each) for each in stage_layers(small_config(LLAMA | shape, layout, {"seq_length": 4096}))]
    assert found == counts if counts else (sum(found[::2]), found[-1]) == (10, 1)


def test_uneven_interleaved_stages_match_one_process():
    model = GPT2 | {"num_layers": 7}
    assert_parity(observe(small_config(model, {"pipeline": 2, "virtual_pipeline": 2})), observe(small_config(model)))
