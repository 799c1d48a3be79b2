"""The decoder and its kernels on the device, against the oracles on the CPU."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwright.kernels import flex
from shardwright.kernels.flex import TILE
from shardwright.models.ffn.moe.experts import ExpertWeights
from shardwright.models.scope import KeyValueCache
from shardwright.training.profiling import profiled, trace_path
from tests.gpu.support import COMPILING, assert_close, needs
from tests.kernels.test_flex import DOCUMENTS, documents_of
from tests.kernels.test_fp8 import layer_and_oracle
from tests.models.oracle import Oracle
from tests.models.test_options import COMBINED, SHAPE, build, inputs_for, results
from tests.options import EXPLICIT, MIXTRAL, ROPE
from tests.training.test_profiling import events_in

pytestmark = pytest.mark.gpu
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
WIDE_HEADS = {"num_layers": 1, "kv_channels": 64, "init_method_std": 0.1}


def on_device(decoder, device, precision, x, inputs, compiled=False):
    """Return the output and the gradients, back on the CPU."""
    decoder.to(device, DTYPES[precision])
    for block in decoder.layers if compiled else ():
        block.compile(dynamic=False)

    def call(x, **inputs):
        return decoder(x.to(device), **{key: value.to(device) for key, value in inputs.items()}).cpu()

    y, gradients = results(call, dict(decoder.named_parameters()), x, inputs)
    return y, {key: gradient.cpu() for key, gradient in gradients.items()}


def assert_matches_the_oracle(options, device, precision, compiled=False, **sizes):
    decoder, (x, inputs) = build(options), inputs_for(options, **sizes)
    doubles = {key: tensor.double().requires_grad_() for key, tensor in decoder.state_dict().items()}
    oracle, trained = Oracle(doubles, True, **SHAPE | options), {k: doubles[k] for k, _ in decoder.named_parameters()}
    wide = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
    expected = results(oracle, trained, x.double(), wide, lambda: oracle.extra_loss)
    for ours, exact in zip(on_device(decoder, device, precision, x, inputs, compiled), expected, strict=True):
        assert_close(ours, exact, precision)


@pytest.mark.parametrize("options", COMBINED, ids=map(str, range(len(COMBINED))))
def test_every_option_matches_the_oracle_in_fp32(options, device):
    assert_matches_the_oracle(options, device, "fp32")


@COMPILING
@pytest.mark.parametrize(
    "options",
    [
        {"kv_channels": 64},
        ROPE | {"normalization": "rmsnorm", "activation": "swiglu", "bias": False, "qk_layernorm": True},
        MIXTRAL | {"moe_top_k": 4},  # with every expert chosen, rounding cannot change a token's experts
        {"layer_type": "decoder", "decoder_attn_mask_type": "padding"},
    ],
    ids=["gpt2", "llama", "mixture", "padding"],
)
def test_bf16_matches_the_oracle(options, compiled, device):
    assert_matches_the_oracle(options | {"num_layers": 2, "init_method_std": 0.1}, device, "bf16", compiled)


def test_an_idle_expert_gets_a_gradient_of_zero_from_the_grouped_product(device):
    experts = build(MIXTRAL | {"num_layers": 1, "precision": "bf16"}).to(device).layers[0].mlp.experts
    torch.full((1 << 18,), torch.nan, device=device)  # so that the allocator's free memory is not zero
    x = torch.randn(8, 32, device=device, dtype=torch.bfloat16)
    gates = torch.tensor([[1.0, -1, -1, -1]] * 3 + [[-1, -1, 1, -1]] * 5, device=device)
    weights = ExpertWeights(experts.fc1.weight, experts.fc2.weight)
    experts(x, gates, torch.arange(8, device=device), weights).square().sum().backward()
    for weight in experts.parameters():
        assert [bool(part.any()) for part in weight.grad.chunk(4)] == [True, False, True, False]


@COMPILING
@pytest.mark.parametrize(
    "options",
    [
        DOCUMENTS | ROPE,
        {"sliding_window": 300, "position_embedding_type": "alibi", "activations_checkpoint_granularity": "selective"},
        DOCUMENTS | {"sliding_window": 300, "position_embedding_type": "relative"},
    ],
    ids=["documents", "window", "learned"],
)
def test_masks_over_several_tiles_match_explicit_scores(options, compiled, device):
    length = 3 * TILE + 9 if device.type == "cuda" else 20
    x = torch.randn(length, 4, 32, generator=torch.Generator().manual_seed(0))
    inputs = {"documents": documents_of(length)} if "reset_attention_mask" in options else {}
    expected = on_device(build(WIDE_HEADS | options | EXPLICIT), "cpu", "fp32", x, inputs)
    decoder = build(WIDE_HEADS | options)
    for ours, exact in zip(on_device(decoder, device, "bf16", x, inputs, compiled), expected, strict=True):
        assert_close(ours, exact, "bf16")
    context = decoder.new_context(x.shape[:2], device, documents=inputs["documents"].to(device) if inputs else None)
    assert isinstance(context.attention_masks[0].mask, flex.Tiles) == (
        device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    )


@pytest.mark.parametrize("kernel", [{}, EXPLICIT, {"attention_dropout": 0.1}], ids=["flex", "explicit", "dropout"])
def test_one_document_does_not_reach_the_next(kernel, device):
    length = 4 * TILE if device.type == "cuda" else 16
    decoder, end = build(WIDE_HEADS | DOCUMENTS | kernel | {"precision": "bf16"}).to(device), length // 2 - 3
    documents, x = (torch.arange(length, device=device)[:, None] >= end).int(), torch.randn(length, 1, 32).to(device)
    outputs = []
    for hidden in (x, torch.cat([-x[:end], x[end:]])):
        torch.manual_seed(0)
        outputs.append(decoder(hidden, documents=documents))
    assert torch.equal(outputs[0][end:], outputs[1][end:])
    assert not torch.allclose(outputs[0][:end], outputs[1][:end])


@pytest.mark.parametrize("precision", DTYPES)
def test_plain_attention_has_a_fused_kernel_and_a_cache_gives_the_same(precision, device):
    needs(device, capability=(8, 0))
    decoder, x = build(WIDE_HEADS | ROPE).to(device, DTYPES[precision]), torch.randn(16, 2, 32).to(device)
    cache = KeyValueCache()
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        (whole := decoder(x)).sum().backward()
    pieces = torch.cat([decoder(part, cache=cache) for part in x.split([14, 1, 1])])
    assert (pieces - whole).norm() < max(8 * torch.finfo(whole.dtype).eps, 1e-4) * whole.norm()


@COMPILING
def test_an_fp8_layer_matches_its_oracle(compiled, device):
    needs(device, capability=(8, 9))
    pairs = layer_and_oracle(device, torch.bfloat16, torch.compile if compiled else lambda layer: layer)
    for key, (ours, oracle) in pairs.items():
        assert (ours - oracle).norm() < 2**-7 * oracle.norm(), key  # the result's own rounding


def test_a_trace_shows_the_devices_work(device, tmp_path):
    with profiled(1, 1, tmp_path, 0):
        torch.ones(64, 64, device=device).mm(torch.ones(64, 64, device=device))
    kinds = {event.get("cat") for event in events_in(trace_path(tmp_path, 1, 0))}
    assert ("kernel" if device.type == "cuda" else "cpu_op") in kinds
