"""Options that leave the function as it is: that each acts. test_options.py shows that it changes nothing."""

import enum
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.kernels import native, table
from shardwright.models.context import AuxiliaryOutputs, LayerContext
from shardwright.models.decoder import get_decoder_model
from shardwright.models.ffn.moe.sinkhorn import sinkhorn
from shardwright.parallel.mcore import ModelParallelConfig
from tests.models.test_options import SHAPE, assert_matches_the_oracle, build, inputs_for
from tests.options import EXPLICIT, FULL, MIXTRAL, ROPE, name
from tests.support import assert_identical, assert_tensors_agree

X = inputs_for({})[0]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation.overloadpacket.__name__, getattr(args[0] if args else None, "dtype", None)))
        return operation(*args, **(kwargs or {}))

    def dtypes(self, part):
        return [dtype for name, dtype in self.calls if part in name and "backward" not in name]


def operators(options):
    decoder = build(options)
    with Operators() as seen:
        decoder(X).sum().backward()
    return seen


def test_the_explicit_path_uses_no_attention_kernel():
    assert [len(operators(each).dtypes("scaled_dot_product")) for each in ({}, EXPLICIT)] == [4, 0]


@pytest.mark.parametrize(
    ("options", "attentions", "activations"),
    [
        ({"activations_checkpoint_granularity": "selective"}, 8, 4),
        (FULL, 8, 8),
        (FULL | {"activations_checkpoint_method": "block", "activations_checkpoint_num_layers": 3}, 7, 7),
    ],
    ids=name,
)
def test_recomputation_runs_just_its_part_again(options, attentions, activations):
    seen = operators(options)
    assert (len(seen.dtypes("scaled_dot_product")), len(seen.dtypes("gelu"))) == (attentions, activations)


@pytest.mark.parametrize(("size", "groups"), [(1, 4), (3, 2), (9, 1)])
def test_uniform_recomputation_keeps_one_input_for_each_group(size, groups):
    decoder, saved = build(FULL | {"activations_checkpoint_num_layers": size, "transformer_block_type": "post_ln"}), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        decoder(X.clone().requires_grad_())
    assert [shape for shape in saved if shape.numel()] == [X.shape] * groups


def test_layer_scaling_keeps_fp16_scores_from_overflowing():
    def is_finite(**options):
        decoder = build(EXPLICIT | {"precision": 16, "num_layers": 1} | options)
        decoder.layers[0].attention.qkv.weight.data *= 300
        return bool(decoder(X).isfinite().all())

    scaling = {"apply_query_key_layer_scaling": True}
    assert [is_finite(), is_finite(**scaling), is_finite(**scaling, layer_number_offset=63)] == [False, False, True]


@pytest.mark.parametrize(
    ("option", "operation"),
    [("bias_activation_fusion", "gelu"), ("masked_softmax_fusion", "softmax"), ("bias_dropout_add_fusion", str(2**30))],
)
def test_a_fusion_decides_whether_its_region_is_compiled(option, operation):
    def is_compiled(value):
        torch.compiler.reset()
        graphs, block = (
            [],
            (decoder := build(EXPLICIT | {option: value, "num_layers": 1, "hidden_dropout": 0.25})).layers[0],
        )
        block.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
        decoder(X)
        assert graphs
        return operation in "".join(graphs)

    assert (is_compiled(True), is_compiled(False)) == (True, False)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        (32, torch.float32),
        (16, torch.float16),
        ("16-mixed", torch.float16),
        ("bf16", torch.bfloat16),
        ("bf16-mixed", torch.bfloat16),
    ],
)
def test_precision_takes_nemos_spellings(precision, dtype):
    y, exact = build({"precision": precision})(X), build({})(X)
    assert y.dtype == dtype
    assert (y - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(
    ("options", "norms", "stream"),
    [
        ({}, torch.bfloat16, torch.bfloat16),
        ({"fp32_residual_connection": True}, torch.float32, torch.float32),
        ({"fp32_residual_connection": True, "transformer_block_type": "post_ln"}, torch.float32, torch.float32),
        ({"fp32_residual_connection": True, "normalization": "low_precision_layernorm"}, torch.bfloat16, torch.float32),
    ],
    ids=name,
)
def test_the_residual_stream_and_the_norms_have_their_dtypes(options, norms, stream):
    options = options | {"precision": "bf16"}
    seen = operators(options)
    assert (set(seen.dtypes("layer_norm")), set(seen.dtypes("addmm"))) == ({norms}, {torch.bfloat16})
    assert build(options | {"post_process": False})(X).dtype == stream


def test_a_legacy_state_dict_has_all_queries_then_all_keys_then_all_values():
    options = {"layer_type": "decoder", "num_layers": 1}
    state = build(options).state_dict()
    legacy = dict(state)
    for kind in ("weight", "bias"):
        heads = state[f"layers.0.attention.qkv.{kind}"].split(8)  # q0 q1 k0 v0 q2 q3 k1 v1
        legacy[f"layers.0.attention.qkv.{kind}"] = torch.cat([heads[n] for n in (0, 1, 4, 5, 2, 6, 3, 7)])
        heads = state[f"layers.0.cross_attention.kv.{kind}"].split(8)
        legacy[f"layers.0.cross_attention.kv.{kind}"] = torch.cat([heads[n] for n in (0, 2, 1, 3)])
    decoder = build(options | {"megatron_legacy": True, "init_method_std": 1})
    decoder.load_state_dict(legacy)
    assert_identical(decoder.state_dict(), state)


def test_nemos_enums_stand_for_their_names():
    mask = enum.Enum("AttnMaskType", ["padding", "causal"])
    assert build({"decoder_attn_mask_type": mask.padding}).model.decoder_attn_mask_type == "padding"


def test_onnx_safe_uses_plain_operators_only():
    used = {name for name, _ in operators({"onnx_safe": True, "normalization": "rmsnorm"}).calls}
    assert "bmm" in used
    assert not [name for name in used if "norm" in name or "attention" in name]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [ROPE | {"normalization": "rmsnorm", "activation": "swiglu"}, {"position_embedding_type": "alibi"}],
    ids=name,
)
def test_an_onnx_safe_decoder_exports(options):
    from onnx.reference import ReferenceEvaluator

    decoder = build({"onnx_safe": True, "num_layers": 2} | options).eval()
    exported = torch.onnx.export(decoder, (X,), input_names=["x"], verbose=False).model_proto
    other = torch.randn(X.shape)
    (y,) = ReferenceEvaluator(exported).run(None, {"x": other.numpy()})
    assert_tensors_agree({"y": torch.from_numpy(y)}, {"y": decoder(other)})


def test_the_grouped_matmul_gives_the_same(monkeypatch):
    """A run has it in bf16 only, which is too coarse for the oracle."""
    grouped = table.Kernel("experts", "always", native.masked_grouped_matmul, lambda *_: True)
    monkeypatch.setattr(table, "TABLE", (grouped, *table.TABLE))
    assert operators(MIXTRAL).dtypes("grouped_mm")
    assert_matches_the_oracle(MIXTRAL | {"num_moe_experts": 16}, length=3, batch=1)  # so that some are idle


@pytest.mark.parametrize("scale", [1, 100])
def test_sinkhorn_balances_a_router_that_prefers_one_expert(scale):
    logits = scale * (torch.randn(256, 4, generator=torch.Generator().manual_seed(0)) + torch.tensor([3, 0, 0, 0]))
    scaled = sinkhorn(logits)
    assert logits.argmax(1).bincount()[0] > 230
    assert scaled.isfinite().all()
    assert scaled.exp().sum(0) == pytest.approx([64] * 4, rel=1e-3)
    assert scaled.argmax(1).bincount().max() < 80


def test_sinkhorns_rounds_after_convergence_change_nothing():
    logits = exact = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    while (excess := (exact := exact.log_softmax(1)).logsumexp(0) - math.log(64)).abs().max() > 1e-4:
        exact = exact - excess
    assert torch.equal(sinkhorn(logits), exact)


def test_sinkhorn_ends_on_logits_that_are_not_finite():
    assert sinkhorn(torch.full((4, 2), torch.nan)).isnan().all()


def test_moe_dropout_replaces_ffn_dropout_inside_experts():
    def varies(layer, **options):
        block = build(MIXTRAL | {"moe_frequency": 2} | options).layers[layer]
        context = LayerContext(torch.arange(len(X)), AuxiliaryOutputs([], {}))
        first, second = (block.spec.feed_forward.run(block.mlp, X, context) for _ in range(2))
        return not torch.equal(first, second)

    assert [varies(layer, moe_dropout=0.5) for layer in (0, 1)] == [False, True]
    assert [varies(layer, ffn_dropout=0.5) for layer in (0, 1)] == [True, False]


def test_special_vectors_start_as_documented():
    options = {
        "normalization": "layernorm1p",
        "position_embedding_type": "kerple",
        "headscale": True,
        "qk_layernorm": True,
    }
    state = get_decoder_model(ModelParallelConfig(), **SHAPE | MIXTRAL | options, moe_expert_bias=True).state_dict()
    assert state.pop("positions.slope").tolist() == [2**-2, 2**-4, 2**-6, 2**-8]
    for key, vector in state.items():
        assert vector.ndim > 1 or (vector == key.endswith(("head_scale", "stretch", "power"))).all(), key


@pytest.mark.parametrize("top_k", [2, 3])
def test_no_long_or_unordered_sum_is_left_to_16_bit_atomics(top_k):
    """On a GPU, `index_add` rounds after each row."""
    options = {"moe_top_k": top_k, "precision": "bf16", "transformer_block_type": "normformer", "num_layers": 1}
    assert operators(MIXTRAL | options).dtypes("index_add") == [torch.float32] * 4
