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
    """A run has neither, so these follow from the tokens."""
    hidden, table = LanguageModel.hidden, torch.randn(37, 32, generator=torch.Generator().manual_seed(0))

    def with_inputs(self, tokens, **options):
        model, inputs = self.decoder.model, {}
        if "decoder" in model.layer_types:
            inputs |= {"context": table[tokens[:5]], "context_mask": tokens[:5] > 9}
        if model.decoder_attn_mask_type == "padding":
            inputs["mask"] = tokens > 4
        self.decoder.forward = partial(type(self.decoder).forward, self.decoder, **inputs)
        return hidden(self, tokens, **options)

    LanguageModel.hidden = with_inputs


@cache
def models(sample):
    """Each sample has every value of every option, in combinations of its own."""
    found = covering(SAMPLES[sample], random.Random(sample))
    found = [each | dropouts_of(each) if number % 2 else each for number, each in enumerate(found)]
    return [{"max_position_embeddings": None if "position_embedding_type" in each else 16} | each for each in found]


def observed(options, layout, size, references=None):
    configs = [small_config(each, layout, {"micro_batch_size": size}) for each in options]
    return observe_two_steps(configs, give_context_and_padding, references)


@cache
def one_process(sample, size):
    return observed(models(sample), {}, size)


def assert_all_match(options, layout, size, references):
    for each, found, wanted in zip(options, observed(options, layout, size, references), references, strict=True):
        try:
            for ours, reference in zip(found, wanted, strict=True):
                assert_identical(ours.before, reference.before)
                assert_parity(ours, reference)
        except AssertionError as error:
            error.add_note(name(each))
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
    options = [{"position_embedding_type": "none"} | each for each in ALONE]
    options.append(MIXTRAL | options[-1] | {"sequence_parallel": "sequence" in layout})
    options += [options[-1] | {"parent_model_type": "encoder_and_decoder"}] * ("pipeline" not in layout)
    assert_all_match(options, layout, 4, observed([each | {"sequence_parallel": None} for each in options], {}, 4))
