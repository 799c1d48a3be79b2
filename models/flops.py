"""A model's FLOPs as MFU counts them: its matmuls, with attention over all pairs, whatever a mask hides."""

from shardwright.conf.schema import Config
from shardwright.models.kinds import gqa_flops
from shardwright.models.spec import LayerSpec, ModelSpec, model_spec


def training_flops(config: Config) -> float:
    """Return the FLOPs for each token of a step. A backward pass costs two forward passes, and companions have none."""
    companions = sum(forward_flops(model_spec(companion.model), config) for companion in config.companions or ())
    spec = model_spec(config.model)
    length = config.train.seq_length
    attention = sum(layer.mixer.flops(layer.model, length) - layer.mixer.flops(layer.model, 0) for layer in spec.layers)
    with_weights = forward_flops(spec, config) - attention
    return 3.0 * attention + (1 + backward_matmuls(spec)) * with_weights + companions


def backward_matmuls(spec: ModelSpec) -> int:
    """Return how many matmuls the backward pass has for one with a weight. LoRA's base needs no weight gradients."""
    return 1 if spec.has_adapters else 2


def forward_flops(spec: ModelSpec, config: Config) -> int:
    """Return the FLOPs for each token of a forward pass. Here and below, `config` gives the shape of a sample."""
    return sum(layer_flops(spec, layer, config) for layer in spec.layers) + output_flops(spec, config)


def output_flops(spec: ModelSpec, config: Config) -> int:
    """Return the FLOPs for each token of all that follows the last layer: the logits, and multi-token prediction."""
    model = spec.model
    assert model.vocab_size is not None
    logits = 2 * model.hidden_size * model.vocab_size
    return (1 + model.mtp_num_layers) * logits + mtp_flops(spec, config)


def mtp_flops(spec: ModelSpec, config: Config) -> int:
    """Return the FLOPs for each token of the multi-token prediction layers, without their logits."""
    projection = 4 * spec.model.hidden_size**2
    return sum(projection + layer_flops(spec, layer, config) for layer in spec.mtp_layers)


def layer_flops(spec: ModelSpec, layer: LayerSpec, config: Config) -> int:
    """Return the FLOPs for each token of one layer's forward pass."""
    flops = layer.mixer.flops(layer.model, config.train.seq_length) + layer.feed_forward.flops(layer.model)
    if layer.cross_attention == "neighbors":
        # A neighbour is two chunks long, so each token of the text comes with this many retrieved ones.
        retrieved = 2 * config.retrieval.neighbors
        flops += gqa_flops(layer.model, retrieved * layer.model.chunk_size, key_tokens=retrieved)
        if layer.number == spec.retrieval_layers[0]:
            flops += sum(_encoder_layer_flops(encoder_layer, retrieved) for encoder_layer in spec.encoder_layers)
    return flops


def _encoder_layer_flops(layer: LayerSpec, retrieved: int) -> int:
    chunk_size = layer.model.chunk_size
    flops = retrieved * (layer.mixer.flops(layer.model, 2 * chunk_size) + layer.feed_forward.flops(layer.model))
    if layer.cross_attention:
        flops += gqa_flops(layer.model, chunk_size, queries=retrieved)
    return flops
