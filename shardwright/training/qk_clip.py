"""QK-clip (Kimi K2, arXiv:2507.20534): shrinking the query and key weights of heads with too large logits."""

from collections.abc import Sequence

from torch import Tensor

from shardwright.models.attention import LARGEST_LOGITS, Attention
from shardwright.models.language_model import LanguageModel
from shardwright.models.spec import ModelSpec
from shardwright.models.statistics import StepStatistics


class QkClip:
    """Reads the largest logit of each head in a step, in the layers that have `model.qk_clip`."""

    def __init__(self, spec: ModelSpec, stages: Sequence[LanguageModel]) -> None:
        layers = spec.layers + spec.mtp_layers
        self._layers = {layer.logged_number: layer.model for layer in layers if layer.model.qk_clip}
        names = {module: name for stage in stages for name, module in stage.named_modules()}
        blocks = [block for stage in stages for decoder in stage.decoders() for block in decoder.blocks()]
        self._local_layers = {
            block.spec.logged_number: (names[module], module)
            for block in blocks
            for module in block.attention.modules()
            if isinstance(module, Attention) and block.spec.model.qk_clip
        }

    def maximum_sizes(self) -> dict[str, int]:
        """Return the name and the size of each maximum that the layers contribute to."""
        return {f"{LARGEST_LOGITS}/{number}": model.num_attention_heads for number, model in self._layers.items()}

    def row_factors(self, statistics: StepStatistics) -> dict[str, Tensor]:
        """Return a factor for each row of the whole tensors to shrink, from statistics that have been all-reduced."""
        factors = {}
        for number, (prefix, attention) in self._local_layers.items():
            limit = self._layers[number].qk_clip
            assert limit is not None
            by_head = limit / statistics[f"{LARGEST_LOGITS}/{number}"].clamp(min=limit)
            for name, rows in attention.factors_on_rows(by_head.float()).items():
                factors[f"{prefix}.{name}.weight"] = factors[f"{prefix}.{name}.bias"] = rows
        return factors
