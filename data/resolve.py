"""From the `data` section of a config to tokenized sources, with one tokenizer for all."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import PurePosixPath
from typing import NamedTuple

from shardwright.conf.schema import DataConfig, as_list
from shardwright.data.cache import Cache, cache_folder
from shardwright.data.corpus import Ranges, complement, length_of, open_corpus
from shardwright.data.dataset import Source, marks_of
from shardwright.data.framing import frames_of
from shardwright.data.holdout import held_out, validated
from shardwright.data.inputs import InputFile, standard_library
from shardwright.data.interface import Corpus
from shardwright.data.retrieval.database import Database
from shardwright.data.rules import PRESENT_RULES, DataRules
from shardwright.data.shards import ShardedCorpus
from shardwright.data.streams import framed, parts_of
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError

DEFAULT_VOCAB_SIZE = 2048


@dataclass(frozen=True)
class Dataset:
    """The tokenizer and the sources of a run, or of one of its stages."""

    tokenizer: Tokenizer
    training: list[Source]
    validation: list[Source]
    database: Database | None = None  # Only a retrieval model has a database.
    dropped: Sequence[Source] = ()  # Only earlier stages have trained on these validation sources.
    gone: Sequence[Source] = ()  # These are the dropped sources whose corpus had been removed when the run started.

    @property
    def readable_validation(self) -> list[Source]:
        return [source for source in self.validation if source not in self.gone]


class Split(NamedTuple):
    """The two sources into which a path is split. Their weights are their sizes."""

    training: Source
    validation: Source


class _PathContents(NamedTuple):
    """What a path names: a tokenized corpus, or else files of raw text."""

    corpus: Corpus | None
    files: list[InputFile]
    cache: Cache

    def tokenized(self, tokenizer: Tokenizer) -> Corpus:
        """Return the corpus, preparing raw text into the cache if need be."""
        return self.corpus or ShardedCorpus(self.cache.corpus(self.files, tokenizer))

    @property
    def locations(self) -> set[str]:
        return {part.location for part in (parts_of(self.corpus) if self.corpus else self.files)}


def resolve(
    data: DataConfig,
    vocab_size: int | None,
    inherited: Tokenizer | None,
    say: Callable[[str], None],
    earlier: Collection[Source] = (),
    rules: DataRules = PRESENT_RULES,
    database: str | None = None,
) -> Dataset:
    """Find the sources, preparing raw text if need be, and choose the validation tokens.

    The tokenizer is the `inherited` one of a checkpoint, else `data.tokenizer`, else that of a prepared source, else
    that of the retrieval `database`, else a BPE of `vocab_size` trained on the raw training text. A new source gets
    `rules`, and an `earlier` one keeps its own.
    """
    cache = Cache(cache_folder(data), data.text_field, say, rules)
    tokenizer = inherited or (load_tokenizer(data.tokenizer) if data.tokenizer else None)
    paths = as_list(data.path)
    val_paths = as_list(data.val_path)
    inputs = [_find_as_earlier(path, cache, tokenizer, earlier) for path in paths]
    if not paths:
        inputs = [_find_as_earlier(None, cache, tokenizer, earlier)]
    val_inputs = [_find_as_earlier(path, cache, tokenizer, earlier) for path in val_paths]
    refuse_overlap(_locations(inputs), _locations(val_inputs))
    if data.text_field != "text" and not any(contents.files for contents in inputs + val_inputs):
        raise UserError("data.text_field has no effect on a tokenized corpus; set data.text_field=text")
    tokenizer = tokenizer or _default_tokenizer(inputs, val_inputs, cache, vocab_size or DEFAULT_VOCAB_SIZE, database)

    splits = []
    for name, contents in zip(distinct_names(paths or ["stdlib"]), inputs, strict=True):
        source, corpus = _open_source(name, contents, tokenizer, data, is_inherited=inherited is not None)
        held = held_out(corpus, data, source.data_rules)
        splits.append(Split(_with_ranges(source, complement(corpus, held)), _with_ranges(source, held)))
    val_sources = []
    for name, contents in zip(distinct_names(val_paths), val_inputs, strict=True):
        source, corpus = _open_source(name, contents, tokenizer, data, is_inherited=inherited is not None)
        val_sources.append(_with_ranges(source, validated(corpus, data, source.data_rules)))
    return blended(data, tokenizer, splits, val_sources)


def blended(data: DataConfig, tokenizer: Tokenizer, splits: list[Split], val_sources: list[Source]) -> Dataset:
    """Make the dataset from the splits of `data.path`, weighted by `data.weights`, and those of `data.val_path`."""
    weights = integer_weights(data.weights or [split.training.weight for split in splits])
    training = []
    validation = []
    for split, weight in zip(splits, weights, strict=True):
        training.append(replace(split.training, weight=weight))
        validation.append(replace(split.validation, weight=weight))
    return Dataset(tokenizer, training, [source for source in validation + val_sources if source.tokens])


def continued_validation(earlier: Sequence[Source], current: Sequence[Source]) -> list[Source]:
    """Return the `earlier` sources with their weights, followed by the new ones of `current` with none.

    So the weighted mean of their losses is that of the same text throughout a run.
    """
    if not earlier:
        return list(current)
    sources = relocated(earlier, current)
    for source in current:
        if not any(map(source.has_tokens_of, sources)):
            is_taken = any(source.name == known.name for known in sources)
            name = f"{source.name}#{len(sources) + 1}" if is_taken else source.name
            sources.append(replace(source, name=name, weight=0))
    return sources


def relocated(sources: Sequence[Source], current: Sequence[Source]) -> list[Source]:
    """Return the sources at the locations that their corpora have among the `current` sources."""
    locations = {source.identity: source.location for source in current}
    return [replace(source, location=locations.get(source.identity, source.location)) for source in sources]


def refuse_overlap(training_files: Iterable[str], validation_files: Iterable[str]) -> None:
    """Raise a `UserError` if a file is named for training and for validation."""
    if both := set(training_files) & set(validation_files):
        raise UserError(f"{min(both)} is in data.path and in data.val_path, so validation would be on training text.")


def _locations(inputs: Sequence[_PathContents]) -> list[str]:
    return [location for contents in inputs for location in contents.locations]


def _find(path: str | None, cache: Cache) -> _PathContents:
    """Find what is at `path`, by the cache's rules. None stands for the default corpus."""
    if path is None:
        return _PathContents(None, standard_library(), cache)
    corpus = open_corpus(path, cache.rules)
    return _PathContents(corpus, [] if corpus else cache.raw_files(path), cache)


def _find_as_earlier(
    path: str | None, cache: Cache, tokenizer: Tokenizer | None, earlier: Collection[Source]
) -> _PathContents:
    """Find what is at `path`. If the rules of an `earlier` source make that source of it again, keep those rules."""
    if tokenizer:
        for rules in {source.data_rules for source in earlier} - {cache.rules}:
            identities = {source.identity for source in earlier if source.data_rules == rules}
            with suppress(UserError):  # What these rules cannot read is none of those sources.
                contents = _find(path, replace(cache, rules=rules))
                if contents.tokenized(tokenizer).identity in identities:
                    return contents
    return _find(path, cache)


def _open_source(
    name: str, contents: _PathContents, tokenizer: Tokenizer, data: DataConfig, is_inherited: bool
) -> tuple[Source, Corpus]:
    """Return a source that has no ranges yet, and its corpus as the run reads it."""
    corpus = contents.tokenized(tokenizer)
    if isinstance(corpus, ShardedCorpus) and not tokenizer.encodes_like(corpus.tokenizer_digest, corpus.vocab_size):
        origin = "the checkpoint's" if is_inherited else "the first source's"
        ending = "."
        if data.add_tokens:
            origin = "the one that has data.add_tokens"
            ending = ", which `prepare --tokenizer MODEL --add-tokens TOKEN...` makes."
        elif data.tokenizer:
            origin = "data.tokenizer"
            ending = ", or set data.tokenizer=null."
        raise UserError(
            f"{corpus.location} was prepared with another tokenizer than {origin}. Prepare it again "
            f"with that one{ending}"
        )
    rules = contents.cache.rules
    frames = frames_of(corpus, tokenizer) if rules.frames_documents else []
    marks = marks_of(corpus)
    corpus = framed(corpus, frames)
    source = Source(
        name, corpus.location, corpus.identity, ranges=[], weight=0, rules=rules.number, frames=frames, marks=marks
    )
    return source, corpus


def _default_tokenizer(
    inputs: Sequence[_PathContents],
    val_inputs: Sequence[_PathContents],
    cache: Cache,
    vocab_size: int,
    database: str | None,
) -> Tokenizer:
    """Return the tokenizer of the first prepared corpus or of the database, or else train one on the raw text."""
    tokenized = [contents.corpus for contents in [*inputs, *val_inputs] if contents.corpus]
    for corpus in tokenized:
        if isinstance(corpus, ShardedCorpus):
            return load_tokenizer(corpus.location)
    if tokenized:
        raise UserError(
            f"{parts_of(tokenized[0])[0].location}.idx does not say which tokenizer made it. Set data.tokenizer to its "
            "Hugging Face name or its tokenizer.json."
        )
    if database:
        return load_tokenizer(database)
    return cache.tokenizer([file for contents in inputs for file in contents.files], vocab_size)


def _with_ranges(source: Source, ranges: Ranges) -> Source:
    return replace(source, ranges=ranges, weight=length_of(ranges))


def integer_weights(weights: Sequence[float]) -> list[int]:
    """Return the smallest whole numbers in these proportions, so that a blend's arithmetic is exact."""
    fractions = [Fraction(str(weight)) for weight in weights]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    scaled = [int(fraction * denominator) for fraction in fractions]
    divisor = math.gcd(*scaled) or 1
    return [weight // divisor for weight in scaled]


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Name the paths by their shortest endings that tell them apart."""
    split_paths = [PurePosixPath(path).parts for path in paths]
    for length in range(1, max(map(len, split_paths), default=0) + 1):
        names = [str(PurePosixPath(*components[-length:])) for components in split_paths]
        if len(set(names)) == len(names):
            return names
    return [f"{components[-1]}#{number}" for number, components in enumerate(split_paths, 1)]
