"""From the `data` section of a config to tokenized sources, with one tokenizer for all."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from shardwright.conf.schema import DataConfig, as_list
from shardwright.data.cache import Cache, default_cache
from shardwright.data.corpus import RULES, Corpus, Ranges, all_but, length_of, open_corpus
from shardwright.data.dataset import Source, marks_of
from shardwright.data.framing import frames_of
from shardwright.data.holdout import held_out, validated
from shardwright.data.inputs import InputFile, standard_library
from shardwright.data.retrieval.database import Database
from shardwright.data.shards import ShardedCorpus
from shardwright.data.streams import framed, parts_of
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError

DEFAULT_VOCAB_SIZE = 2048


@dataclass(frozen=True)
class Dataset:
    tokenizer: Tokenizer
    training: list[Source]
    validation: list[Source]
    database: Database | None = None  # of a retrieval model
    dropped: Sequence[Source] = ()  # those of `validation` that only earlier stages have trained on
    gone: Sequence[Source] = ()  # those of the dropped whose corpus had been removed when the run started

    @property
    def readable_validation(self) -> list[Source]:
        return [source for source in self.validation if source not in self.gone]


class _Input(NamedTuple):
    """What a path names: a tokenized corpus, or else files of raw text."""

    corpus: Corpus | None
    files: list[InputFile]
    cache: Cache

    def tokenized(self, tokenizer: Tokenizer) -> Corpus:
        return self.corpus or ShardedCorpus(self.cache.corpus(self.files, tokenizer))

    @property
    def locations(self) -> set[str]:
        return {each.location for each in (parts_of(self.corpus) if self.corpus else self.files)}


def resolve(
    data: DataConfig,
    vocab_size: int | None,
    inherited: Tokenizer | None,
    say: Callable[[str], None],
    earlier: Collection[Source] = (),
    rules: int = RULES,
) -> Dataset:
    """Find the sources, preparing raw text if need be, and choose the validation tokens.

    The tokenizer is the `inherited` one of a checkpoint, else `data.tokenizer`, else that of a prepared
    source, else a BPE of `vocab_size` trained on the raw training text. An `earlier` source keeps its rules.
    """
    cache = Cache(Path(data.cache_dir) if data.cache_dir else default_cache(), data.text_field, say, rules)
    tokenizer = inherited or (load_tokenizer(data.tokenizer) if data.tokenizer else None)

    def find(path: str | None) -> _Input:
        if tokenizer and (old := {source.identity for source in earlier if source.rules == 1}):
            with suppress(UserError):  # then it is none of those
                if (found := _find(path, replace(cache, rules=1))).tokenized(tokenizer).identity in old:
                    return found
        return _find(path, cache)

    paths, val_paths = as_list(data.path), as_list(data.val_path)
    inputs, val_inputs = [*map(find, paths)] or [find(None)], [*map(find, val_paths)]
    refuse_overlap(*([path for found in side for path in found.locations] for side in (inputs, val_inputs)))
    if data.text_field != "text" and not any(found.files for found in inputs + val_inputs):
        raise UserError("data.text_field has no effect on a tokenized corpus; set data.text_field=text")
    chosen = tokenizer or _own_tokenizer(inputs, val_inputs, cache, vocab_size or DEFAULT_VOCAB_SIZE)
    origin = "data.tokenizer" if data.tokenizer else "the checkpoint's" if inherited else "the first source's"

    def open_source(name: str, found: _Input) -> tuple[Source, Corpus]:
        corpus = found.tokenized(chosen)
        if isinstance(corpus, ShardedCorpus) and corpus.tokenizer_digest != chosen.digest:
            raise UserError(
                f"{corpus.location} was prepared with another tokenizer than {origin}. Prepare it again "
                "with that one" + (", or set data.tokenizer=null." if data.tokenizer else ".")
            )
        frames = frames_of(corpus, chosen) if found.cache.rules > 1 else []
        corpus, marks = framed(corpus, frames), marks_of(corpus)
        return Source(name, corpus.location, corpus.identity, [], 0, found.cache.rules, frames, marks), corpus

    pairs = []
    for source, corpus in map(open_source, distinct(paths or ["stdlib"]), inputs):
        held = held_out(corpus, data, source.rules)
        pairs.append((_cut(source, all_but(corpus, held)), _cut(source, held)))
    apart = map(open_source, distinct(val_paths), val_inputs)
    return blended(data, chosen, pairs, [_cut(each, validated(corpus, data, each.rules)) for each, corpus in apart])


def blended(data: DataConfig, tokenizer: Tokenizer, pairs: list[tuple[Source, Source]], apart: list[Source]) -> Dataset:
    """`pairs` has what is trained on and what is held out of each source, and `apart` those of `data.val_path`."""
    weights = whole_numbers(data.weights or [source.weight for source, _ in pairs])
    training, held = (
        [replace(source, weight=weight) for source, weight in zip(side, weights, strict=True)]
        for side in zip(*pairs, strict=True)
    )
    return Dataset(tokenizer, training, [source for source in held + apart if source.tokens])


def continued_validation(earlier: Sequence[Source], own: Sequence[Source]) -> list[Source]:
    """Return the `earlier` sources with their weights, followed by the new ones of `own` with none.

    So the weighted mean of their losses is that of the same text throughout a run.
    """
    if not earlier:
        return list(own)
    sources = relocated(earlier, own)
    for source in own:
        if not any(map(source.has_tokens_of, sources)):
            is_taken = any(source.name == other.name for other in sources)
            name = f"{source.name}#{len(sources) + 1}" if is_taken else source.name
            sources.append(replace(source, name=name, weight=0))
    return sources


def relocated(sources: Sequence[Source], found: Sequence[Source]) -> list[Source]:
    """Return the sources at the locations where their corpora have now been `found`."""
    locations = {source.identity: source.location for source in found}
    return [replace(source, location=locations.get(source.identity, source.location)) for source in sources]


def refuse_overlap(trained: Iterable[str], validated: Iterable[str]) -> None:
    for both in sorted(set(trained) & set(validated)):
        raise UserError(f"{both} is in data.path and in data.val_path, so validation would be on training text.")


def _find(path: str | None, cache: Cache) -> _Input:
    if path is None:
        return _Input(None, standard_library(), cache)
    corpus = open_corpus(path, cache.rules)
    return _Input(corpus, [] if corpus else cache.raw_files(path), cache)


def _own_tokenizer(inputs: Sequence[_Input], val_inputs: Sequence[_Input], cache: Cache, vocab_size: int) -> Tokenizer:
    tokenized = [found.corpus for found in [*inputs, *val_inputs] if found.corpus]
    for corpus in tokenized:
        if isinstance(corpus, ShardedCorpus):
            return load_tokenizer(corpus.location)
    if tokenized:
        raise UserError(
            f"{parts_of(tokenized[0])[0].location}.idx does not say which tokenizer made it. Set data.tokenizer to its "
            "Hugging Face name or its tokenizer.json."
        )
    return cache.tokenizer([file for found in inputs for file in found.files], vocab_size)


def _cut(source: Source, ranges: Ranges) -> Source:
    return replace(source, ranges=ranges, weight=length_of(ranges))


def whole_numbers(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in these proportions, so that a blend's arithmetic is exact."""
    exact = [Fraction(str(weight)) for weight in weights]
    scaled = [int(weight * math.lcm(*(each.denominator for each in exact))) for weight in exact]
    return [weight // (math.gcd(*scaled) or 1) for weight in scaled]


def distinct(paths: Sequence[str]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [PurePosixPath(path).parts for path in paths]
    for length in range(1, max(map(len, parts), default=0) + 1):
        names = [str(PurePosixPath(*each[-length:])) for each in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{each[-1]}#{number}" for number, each in enumerate(parts, 1)]
