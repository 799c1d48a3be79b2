"""The samples of any step of a run, from its folder and its corpora alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import yaml

from shardwright.conf.stages import stage_ends, stage_of
from shardwright.data.batch import IGNORED
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.order import Cursor
from shardwright.data.tokenizer import load_tokenizer
from shardwright.errors import UserError
from shardwright.registry import RECIPES, require_plugins
from shardwright.stored.migrations.configs import stored_config, stored_train_config
from shardwright.stored.stretches import read_stretches
from shardwright.training.run_folder import CONFIG


@dataclass(frozen=True)
class Sample:
    number: int  # in the run, from 0
    source: str
    epoch: int  # of that source, from 1
    documents: list[int]  # their numbers in its corpus, from 0
    skipped: bool
    text: str  # unless all is counted, with ⟦ and ⟧ around what is
    tokens: list[int]
    counted: list[bool]  # whether the loss has that token as a label


def samples_of_step(run: Path, step: int) -> Iterator[Sample]:
    stretches = read_stretches(run)
    if not stretches:
        raise UserError(f"{run} is not a run folder. Give one such as runs/tiny.")
    first, last = stretches[0]["first_step"], stretches[-1]["train"]["steps"]
    if not first <= step <= last:
        earlier = " Earlier ones are in the run that it was forked from." if 1 <= step < first else ""
        raise UserError(f"{run} has steps {first} to {last}, and no step {step}.{earlier}")
    stretch = [each for each in stretches if each["first_step"] <= step][-1]
    latest = {source["identity"]: source["location"] for each in stretches for source in each["sources"]}  # data moves
    sources = [Source(**source | {"location": latest[source["identity"]]}) for source in stretch["sources"]]
    train = stored_train_config(stretch["train"])
    blend = Blend.begin(sources, train.seq_length, stretch["seed"])  # as each start of version 1 did
    if "cursors" in stretch:
        blend = Blend(sources, [Cursor(**cursor) for cursor in stretch["cursors"]], stretch["blend_start"])
    config = stored_config(yaml.safe_load((run / CONFIG).read_bytes()))
    if config.recipe not in RECIPES:
        require_plugins(config, run, with_recipe=True)
    if step > stage_ends(config)[stage := stage_of(config, stretches[-1]["first_step"])]:
        raise UserError(f"step {step} lies after stage {stage + 1}, in a stage that {run} has not begun.")
    recipe, tokenizer = RECIPES.of(config), load_tokenizer(str(run.absolute()))
    samples = recipe.training_samples(blend)
    decode = partial(tokenizer.decoder().decode, skip_special_tokens=False)

    for number in train.samples_of(step, after=(stretch["first_step"] - 1, stretch["first_sample"])):
        (source, epoch, _), sample = blend.place(number), recipe.prepare(samples.sample(number, tokenizer.vocab_size))
        tokens, counted = (
            [*sample.tokens.tolist(), int(sample.labels[-1])],
            [False, *(sample.labels != IGNORED).tolist()],
        )
        length = sample.real_tokens + counted[-1]
        tokens, counted = tokens[:length], counted[:length]
        text = decode(tokens)
        if not all(counted[1:]):
            runs = groupby(zip(tokens, counted, strict=True), key=lambda pair: pair[1])
            text = "".join(("⟦{}⟧" if counts else "{}").format(decode([id for id, _ in run])) for counts, run in runs)
        documents = samples.documents(number)
        yield Sample(number, sources[source].name, epoch + 1, documents, train.skips(step), text, tokens, counted)
