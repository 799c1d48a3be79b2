"""Every option value on the layouts, against one process. tests/models/test_options.py holds that to the oracle."""

import random
from functools import cache, partial

import pytest
import torch

from shardwright.models.language_model import LanguageModel
from tests.observe import assert_parity, observe_two_steps
from tests.options import ALONE, COMPUTATION, EMBEDDING, FUNCTION, MIXTRAL, RETRO_CHOICES, covering, dropouts_of, name
from tests.support import assert_identical, small_config

SEQUENCE = {"tensor": 2, "sequence": True}
EXPERT = {"expert": 2, "data": 2}
CHOICES = FUNCTION | COMPUTATION | EMBEDDING
ONLY_MIXTURES = {"mixture": FUNCTION["mixture"][1:]}
SAMPLES = {
    "first": CHOICES,
    "second": CHOICES,
    "mixtures": CHOICES | ONLY_MIXTURES,
    "retro": RETRO_CHOICES | EMBEDDING,
    "retro mixtures": {key: RETRO_CHOICES[key] for key in ("layers", "recomputation")} | ONLY_MIXTURES,
}


def give_context_and_padding():
    """Derive the decoder's extra inputs from the tokens, since a run does not have them."""
    enter, table = LanguageModel._enter, torch.randn(37, 32, generator=torch.Generator().manual_seed(0))

    def with_inputs(self, tokens, *arguments):
        decoder = self.decoder
        if "decoder" in self.model.layer_types:
            decoder.memory_of = lambda *_: type(decoder).memory_of(decoder, table[tokens[:5]], tokens[:5] > 9)
        if self.model.decoder_attn_mask_type == "padding":
            decoder.new_context = partial(type(decoder).new_context, decoder, padding_mask=tokens > 4)
        return enter(self, tokens, *arguments)

    LanguageModel._enter = with_inputs


@cache
def models(sample):
    """Return models that have every value of every option between them, in combinations that depend on the sample."""
    picks = covering(SAMPLES[sample], random.Random(sample))
    picks = [pick | dropouts_of(pick) if number % 2 else pick for number, pick in enumerate(picks)]
    return [{"max_position_embeddings": None if "position_embedding_type" in pick else 16} | pick for pick in picks]


def observed(options, layout, size, references=None):
    configs = [small_config(pick, layout, {"micro_batch_size": size}) for pick in options]
    return observe_two_steps(configs, give_context_and_padding, references)


@cache
def one_process(sample, size):
    return observed(models(sample), {}, size)


def assert_all_match(options, layout, size, references):
    for pick, our_steps, reference_steps in zip(
        options, observed(options, layout, size, references), references, strict=True
    ):
        try:
            for ours, reference in zip(our_steps, reference_steps, strict=True):
                assert_identical(ours.before, reference.before)
                assert_parity(ours, reference)
        except AssertionError as error:
            error.add_note(name(pick))
            raise


@pytest.mark.parametrize(
    ("sample", "layout"),
    [
        ("first", SEQUENCE),
        pytest.param("first", {"pipeline": 2}, marks=pytest.mark.slow),
        pytest.param("first", {"context": 2}, marks=pytest.mark.slow),
        ("first", {"context": 2, "tensor": 2}),  # which leaves a rank half a key-value head
        pytest.param("first", {"context": 4}, marks=pytest.mark.slow),
        pytest.param("second", {"tensor": 2}, marks=pytest.mark.slow),
        pytest.param("second", SEQUENCE | {"context": 2}, marks=pytest.mark.slow),
        ("second", {"pipeline": 2, "virtual_pipeline": 2, "data": 2}),
        pytest.param("second", {"pipeline": 2, "context": 2}, marks=pytest.mark.slow),
        pytest.param("mixtures", EXPERT, marks=pytest.mark.slow),
        pytest.param("mixtures", {"expert": 2, "data": 4}, marks=pytest.mark.slow),
        ("mixtures", EXPERT | SEQUENCE),
        pytest.param("mixtures", EXPERT | {"tensor": 2}, marks=pytest.mark.slow),
        pytest.param("mixtures", EXPERT | {"pipeline": 2}, marks=pytest.mark.slow),
        ("retro", SEQUENCE),
        pytest.param("retro", {"pipeline": 2}, marks=pytest.mark.slow),
        pytest.param("retro mixtures", SEQUENCE | {"pipeline": 2}, marks=pytest.mark.slow),
        ("retro mixtures", EXPERT | {"pipeline": 2}),
        pytest.param("retro", {"tensor": 2}, marks=pytest.mark.slow),
        pytest.param("retro", SEQUENCE | {"pipeline": 2, "virtual_pipeline": 2}, marks=pytest.mark.slow),
        pytest.param("mixtures", EXPERT | {"context": 2}, marks=pytest.mark.slow),
        pytest.param("mixtures", {"expert": 4, "data": 4}, marks=pytest.mark.slow),
        pytest.param("mixtures", EXPERT | SEQUENCE | {"pipeline": 2, "virtual_pipeline": 2}, marks=pytest.mark.slow),
    ],
    ids=name,
)
def test_every_option_matches_one_process(sample, layout):
    # Exchanges take most of the time, so micro-batches are few. A mixture depends on their size.
    size = 8 // (layout.get("data", 1) * layout.get("pipeline", 1))
    assert_all_match(models(sample), layout, size, one_process(sample, size))


@pytest.mark.parametrize("layout", [SEQUENCE, {"pipeline": 2}], ids=name)
def test_so_do_the_options_that_combine_with_few_others(layout):
    options = [{"position_embedding_type": "none"} | pick for pick in ALONE]
    options.append(MIXTRAL | options[-1] | {"sequence_parallel": "sequence" in layout})
    options += [options[-1] | {"parent_model_type": "encoder_and_decoder"}] * ("pipeline" not in layout)
    assert_all_match(options, layout, 4, observed([pick | {"sequence_parallel": None} for pick in options], {}, 4))
