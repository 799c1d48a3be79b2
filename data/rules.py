"""The rules by which files become a source's tokens, its validation split and its order of samples."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataRules:
    """The behaviour that decides a source's batches. The defaults are what every new source gets.

    A run keeps the rules that each of its sources began with, so that it resumes with its own batches.
    `stored/migrations/corpora.py` supplies those that differ from the defaults.
    """

    number: int = 2
    """How stored files and cache keys name these rules."""
    skips_non_data_files: bool = True
    """A folder's README, licence and scripts are left out."""
    refuses_lfs_pointers: bool = True
    """A Git LFS pointer among the input files is an error, and not a document."""
    splits_files: bool = True
    """Text files are split at separators, and CSV files into rows. Otherwise each such file is one document."""
    repairs_document_index: bool = True
    """The sequences of a `.bin/.idx` pair are its documents if its list of documents is incomplete."""
    frames_documents: bool = True
    """Documents get the tokenizer's start tokens, and an end token where a corpus lacks it."""
    holds_out_by_tokens: bool = True
    """The validation split must come near its share of the tokens, and not only of the documents."""
    shuffles_in_pools: bool = True
    """An epoch is shuffled in pools of blocks, so that the sequence length can change within it. See `Cursor`."""


PRESENT_RULES = DataRules()
