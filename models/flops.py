"""A model's FLOPs as MFU counts them: its matmuls, with attention over all pairs, whatever a mask hides."""

from shardwright.conf.schema import Config
from shardwright.models.kinds import mlp_flops
from shardwright.registry import ARCHITECTURES, ATTENTIONS, MLPS


def training_flops(config: Config) -> float:
    """Per token, of the forward pass and a backward pass of twice its cost."""
    model = config.model
    return 3.0 * (sum(layer_flops(config, number) for number in range(model.num_layers)) + output_flops(config))


def output_flops(config: Config) -> int:
    """Per token, of the forward pass after the last layer."""
    model = config.model
    assert model.vocab_size is not None
    return (1 + model.mtp_num_layers) * 2 * model.hidden_size * model.vocab_size + mtp_flops(config)


def mtp_flops(config: Config) -> int:
    """Without their logits."""
    model = config.model
    return model.mtp_num_layers * (4 * model.hidden_size**2 + layer_flops(config, model.num_layers - 1))


def layer_flops(config: Config, number: int) -> int:
    """Per token, of one layer's forward pass."""
    model = config.model
    flops = ATTENTIONS.of(model).flops(model, config.train.seq_length)
    flops += ARCHITECTURES.of(model).extra_flops(config, number)
    if number not in model.moe_layers:
        return flops + MLPS.of(model).flops(model)
    router = 2 * model.hidden_size * model.num_moe_experts
    return flops + router + mlp_flops(model, (model.moe_top_k + model.moe_shared_experts) * model.expert_width)
