"""`train.precision=fp8`, as a CPU emulates it."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from shardwright.errors import UserError
from shardwright.kernels import fp8, table
from shardwright.launch.checks import check
from shardwright.launch.local import run_ranks
from shardwright.parallel import layers
from shardwright.parallel.config import changed
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.verify.parity import randomised_trainer, snapshot
from tests.observe import assemble, assert_parity, observe, share_of_batch
from tests.options import MIXTRAL, name
from tests.support import GPT2, LLAMA, assert_identical, assert_tensors_agree, column, small_config, stored_tensors

FP8 = {"precision": "fp8"}
E4M3, E5M2 = (3, -6, 448), (2, -14, 57344)  # bits of the fraction, the least exponent, and the largest value


def rounded(x, bits, least_exponent, largest):
    """Scaled to fill the format, rounded to its nearest value, and scaled back."""
    scale = (largest / x.detach().abs().max().double()).float()
    scaled = (x.detach().float() * scale).double()
    unit = 2 ** (scaled.abs().log2().floor().clamp(min=least_exponent) - bits)
    return (scaled / unit).round() * unit / scale


def layer_and_oracle(device, dtype=torch.float32, wrap=lambda layer: layer):
    """Return the output, and the gradients of the input and the weight."""
    torch.manual_seed(0)
    config = changed(ModelParallelConfig(params_dtype=dtype), kernels=table.KernelOptions(fp8=True))
    with device:
        layer = layers.ColumnLinear(config, 32, 48, bias=True)
        # Over several powers of ten, so that some fall below the formats' normal numbers.
        x, grad = ((torch.randn(16, 2, size) * (3 * torch.randn(size)).exp()).to(dtype) for size in (32, 48))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    y = wrap(layer)(x.requires_grad_())
    y.backward(grad)
    x8, weight8, grad8 = rounded(x, *E4M3), rounded(layer.weight, *E4M3), rounded(grad, *E5M2)
    return {
        "y": (y, x8 @ weight8.T + layer.bias),
        "x": (x.grad, grad8 @ weight8),
        "weight": (layer.weight.grad, grad8.flatten(0, 1).T @ x8.flatten(0, 1)),
        "bias": (layer.bias.grad, grad.double().sum((0, 1))),
    }


def test_a_layer_multiplies_operands_that_are_rounded_to_8_bits():
    for key, (ours, oracle) in layer_and_oracle(torch.device("cpu")).items():
        assert_tensors_agree({key: ours}, {key: oracle})


def test_a_layer_gives_the_bits_of_torchaos():
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    torch.manual_seed(0)
    theirs = Float8Linear(32, 48, bias=False, dtype=torch.bfloat16, config=Float8LinearConfig(emulate=True))
    x, grad = torch.randn(16, 32).bfloat16().requires_grad_(), torch.randn(16, 48).bfloat16()
    results = [
        dict(zip("xwy", (*torch.autograd.grad(y, (x, theirs.weight), grad), y), strict=True))
        for y in (fp8.linear(x, theirs.weight, emulate=True), theirs(x))
    ]
    assert_identical(*results)


def test_experts_multiply_rows_and_matrices_that_are_rounded_to_8_bits():
    torch.manual_seed(0)
    counts = [3, 0, 21]
    # Each row and each expert has a magnitude of its own, which one scale for all would round away.
    x, grad = ((torch.randn(24, size) * (4 * torch.randn(24, 1)).exp()).bfloat16() for size in (32, 48))
    weights = (torch.randn(3, 48, 32) * torch.tensor([1e-6, 1, 1])[:, None, None]).bfloat16().requires_grad_()
    y = fp8.grouped_matmul(x.requires_grad_(), weights, torch.tensor(counts), emulate=True)
    y.backward(grad)
    x8, grad8, weights8 = (torch.stack([rounded(part, *E4M3) for part in whole]) for whole in (x, grad, weights))
    by_row = weights8.repeat_interleave(torch.tensor(counts), 0)
    parts = zip(grad.double().split(counts), x.double().split(counts), strict=True)
    for ours, oracle in [
        (y, torch.einsum("ri,roi->ro", x8, by_row)),
        (x.grad, torch.einsum("ro,roi->ri", grad8, by_row)),
        (weights.grad.flatten(1), torch.stack([grads.T @ rows for grads, rows in parts]).flatten(1)),
    ]:
        assert ((ours - oracle).norm(dim=1) <= 2**-7 * oracle.norm(dim=1)).all()


def casts_in_two_steps(world, config):
    trainer = randomised_trainer(world, config)
    cast, shapes = fp8._cast, []
    fp8._cast = lambda x, *rest: shapes.append(tuple(x.shape)) or cast(x, *rest)
    for step in (1, 2):
        trainer.update(trainer.compute_gradients(step, share_of_batch(world, config, step)), 0.01)
    return shapes.count((2, 96, 32)), snapshot(trainer.optimizer.pieces("weight"))


def test_a_weight_is_cast_once_a_step_and_that_changes_no_bit():
    """FSDP keeps no casts, and so is the reference."""
    model, train = LLAMA | MIXTRAL | {"num_layers": 1}, FP8 | {"micro_batch_size": 1, "deterministic": True}
    layout = {"data": 2, "expert": 2}
    configs = [small_config(model, layout | {"shard": shard}, train) for shard in ("optimizer", "full")]
    kept, recast = (
        list(zip(*run_ranks(config.parallel, casts_in_two_steps, config), strict=True)) for config in configs
    )
    assert (kept[0], recast[0]) == ((2, 2), (16, 16))
    assert_identical(assemble(kept[1]), assemble(recast[1]))


def with_an_exact_product():
    table.TABLE = (table.Kernel("linear", "exact", F.linear, lambda at: True), *table.TABLE)


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"tensor": 2, "sequence": True, "data": 2}], ids=name)
def test_the_exchanges_around_the_product_have_parity(layout):
    model = GPT2 | {"num_layers": 2, "activation": "geglu"}
    assert_parity(observe(small_config(model, layout), with_an_exact_product), observe(small_config(model)))


@pytest.mark.parametrize(
    ("layout", "compiled"), [({}, False), pytest.param({"tensor": 2}, True, marks=pytest.mark.slow)], ids=name
)
def test_a_step_follows_fp32_to_the_rounding_of_8_bits(layout, compiled):
    model = LLAMA | {"num_layers": 1, "ffn_hidden_size": 64, "init_method_std": 0.1}
    ours, exact = observe(small_config(model, layout, FP8 | {"compile": compiled})), observe(small_config(model))
    assert ours.losses == pytest.approx(exact.losses, rel=2**-6)
    for key, expected in exact.gradients[0].items():
        error = (ours.gradients[0][key] - expected).norm() / expected.norm()
        # e5m2 rounds by up to an eighth. bf16 alone would stay under the lower bound.
        assert (2**-5 if "layers" in key else 0) < error < 2 * 2**-3, key


def test_a_run_resumes_exactly_and_not_in_another_precision(train):
    settings = ["train.precision=fp8", "model.num_layers=1", "train.steps=2"]
    settings += ["train.global_batch_size=2", "train.micro_batch_size=2"]
    assert "fp8 matmul (emulated)" in train("whole", *settings).out
    train("halves", *settings, "train.stop_at=1")
    assert "train.precision was fp8" in train("halves", *settings, "train.precision=bf16", ok=False).err
    train("halves", *settings)
    assert column("halves") == column("whole")
    assert_identical(stored_tensors("halves", 2), stored_tensors("whole", 2))


@pytest.mark.parametrize(
    ("model", "layout", "train", "message"),
    [
        ({}, {"tensor": 2}, {}, "16 on each of 2 ranks for model.ffn_hidden_size, which is 48; 32 or 64"),
        ({}, {}, {"seq_length": 8}, "16 for train.seq_length"),
        ({}, {}, {"kernels": "apex"}, "set train.kernels=torch"),
    ],
    ids=name,
)
def test_what_a_gpus_kernel_would_refuse_is_refused_first(model, layout, train, message):
    with pytest.raises(UserError, match=message):
        check(small_config(LLAMA | model, layout, FP8 | train))


def test_it_is_refused_on_an_older_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100")
    with pytest.raises(UserError, match="this is a NVIDIA A100"):
        fp8.require(on_gpus=True)


def with_an_fp8_matmul_that_loses_the_weights_gradient_scale(world):
    sound = fp8._Linear.apply
    fp8._Linear = SimpleNamespace(apply=lambda x, weight, *rest: sound(x, 2 * weight - weight.detach(), *rest))


def test_a_faulty_fp8_matmul_stops_the_run_before_step_1(train, tamper):
    tamper(with_an_fp8_matmul_that_loses_the_weights_gradient_scale)
    result = train("run", "train.precision=fp8", ok=False)
    assert "fp8 matmul (emulated) differs from its definition: the gradient of weight" in result.err
    assert "set train.precision=bf16" in result.err
    assert "step 1" not in result.out
