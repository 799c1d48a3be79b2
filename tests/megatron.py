"""The parts of megatron-core that only tests use, as an oracle."""

import warnings

with warnings.catch_warnings(action="ignore"):
    from megatron.core import num_microbatches_calculator  # noqa: TID251
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder  # noqa: TID251
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler  # noqa: TID251

BatchSizeRamp = getattr(num_microbatches_calculator, "RampupBatchsizeNumMicroBatchesCalculator", None)  # not in 0.21

__all__ = ["BatchSizeRamp", "IndexedDataset", "IndexedDatasetBuilder", "OptimizerParamScheduler"]
