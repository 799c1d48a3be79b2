"""Recovering the samples of any step of a run, from its folder and its corpora alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import yaml

from shardwright.conf.stages import stage_ends, stage_of
from shardwright.data.batch import IGNORED
from shardwright.data.dataset import Source
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import UserError
from shardwright.registry import RECIPES, require_plugins
from shardwright.store.url_path import AnyPath
from shardwright.stored.migrations.configs import stored_config, stored_train_config
from shardwright.stored.migrations.runs import stored_blend
from shardwright.stored.stretches import read_stretches
from shardwright.training.run_folder import CONFIG


@dataclass(frozen=True)
class StepSample:
    """One sample of a step, as `shardwright batch` prints it."""

    number: int  # A run's samples are counted from 0.
    source: str
    epoch: int  # The epochs of that source are counted from 1.
    documents: list[int]  # These are the numbers of the sample's documents in the corpus, counted from 0.
    skipped: bool
    text: str  # ⟦ and ⟧ enclose the tokens that the loss counts, unless it counts all.
    tokens: list[int]
    counted: list[bool]  # This says for each token whether the loss has it as a label.


def samples_of_step(run: AnyPath, step: int) -> Iterator[StepSample]:
    """Yield the samples of a step's global batch, in order."""
    stretches = read_stretches(run)
    stretch = _stretch_with_step(run, stretches, step)
    sources = _sources_at_latest_locations(stretch, stretches)
    train = stored_train_config(stretch["train"])
    blend = stored_blend(stretch, sources, train.seq_length)

    config = stored_config(yaml.safe_load((run / CONFIG).read_bytes()))
    if config.recipe not in RECIPES:
        require_plugins(config, run, with_recipe=True)
    latest_stage = stage_of(config, stretches[-1]["first_step"])
    if step > stage_ends(config)[latest_stage]:
        raise UserError(f"step {step} lies after stage {latest_stage + 1}, in a stage that {run} has not begun.")
    recipe = RECIPES.of(config)
    tokenizer = load_tokenizer(str(run.absolute()))
    samples = recipe.training_samples(blend)
    decoder = tokenizer.decoder()

    for number in train.samples_of(step, after=(stretch["first_step"] - 1, stretch["first_sample"])):
        source_index, epoch, _ = blend.place(number)
        sample = recipe.prepare(samples.sample(number, tokenizer.vocab_size))
        # The labels are the tokens shifted by one, so the last label adds a token, and the first token is no label.
        tokens = [*sample.tokens.tolist(), int(sample.labels[-1])]
        counted = [False, *(sample.labels != IGNORED).tolist()]
        length = sample.real_tokens + 1 if counted[-1] else sample.real_tokens
        yield StepSample(
            number=number,
            source=sources[source_index].name,
            epoch=epoch + 1,
            documents=samples.documents(number),
            skipped=train.skips(step),
            text=_marked_text(decoder, tokens[:length], counted[:length]),
            tokens=tokens[:length],
            counted=counted[:length],
        )


def _stretch_with_step(run: AnyPath, stretches: list[dict[str, Any]], step: int) -> dict[str, Any]:
    """Return the record of the start of the run that did this step, or would do it."""
    if not stretches:
        raise UserError(f"{run} is not a run folder. Give one such as runs/tiny.")
    first_step = stretches[0]["first_step"]
    last_step = stretches[-1]["train"]["steps"]
    if not first_step <= step <= last_step:
        hint = " Earlier ones are in the run that it was forked from." if 1 <= step < first_step else ""
        raise UserError(f"{run} has steps {first_step} to {last_step}, and no step {step}.{hint}")
    return next(stretch for stretch in reversed(stretches) if stretch["first_step"] <= step)


def _sources_at_latest_locations(stretch: dict[str, Any], stretches: list[dict[str, Any]]) -> list[Source]:
    """Return the sources of `stretch`, each where the run last saw it, since data may move between starts."""
    locations = {source["identity"]: source["location"] for record in stretches for source in record["sources"]}
    return [Source.parse(source | {"location": locations[source["identity"]]}) for source in stretch["sources"]]


def _marked_text(decoder: Any, tokens: list[int], counted: list[bool]) -> str:
    """Decode the tokens, with ⟦ and ⟧ around those that the loss counts, unless it counts all that it can."""
    decode = partial(decoder.decode, skip_special_tokens=False)
    if all(counted[1:]):
        return decode(tokens)
    parts = []
    for is_counted, positions in groupby(range(len(tokens)), key=lambda position: counted[position]):
        text = decode([tokens[position] for position in positions])
        parts.append(f"⟦{text}⟧" if is_counted else text)
    return "".join(parts)
