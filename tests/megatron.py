"""The parts of megatron-core that only tests use, as an oracle."""

import warnings

with warnings.catch_warnings(action="ignore"):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder  # noqa: TID251

__all__ = ["IndexedDataset", "IndexedDatasetBuilder"]
