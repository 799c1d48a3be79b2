"""`train.kernels=apex` against a stand-in with Apex's interface. The real kernels need a GPU, and are not run here."""

import sys
from collections import Counter
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from shardwright.kernels import apex
from shardwright.launch import run
from shardwright.launch.local import run_ranks
from shardwright.verify.parity import randomised_trainer
from tests.observe import assert_parity, observe, share_of_batch
from tests.options import MIXTRAL, name
from tests.support import GPT2, LLAMA, assert_tensors_agree, column, small_config, stored_tensors

CALLS = Counter()
APEX = {"kernels": "apex"}


class FusedAdam(torch.optim.Optimizer):
    """As Apex's: it counts steps by group, knows no `grad_scale`, and fails on an empty group."""

    def __init__(self, params, lr, betas, eps, adam_w_mode):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def step(self):
        CALLS["adam"] += 1
        for group in self.param_groups:
            assert group["params"]
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                mean = self.state[p]["exp_avg"].lerp_(p.grad, 1 - beta1) / (1 - beta1**step)
                square = self.state[p]["exp_avg_sq"].lerp_(p.grad**2, 1 - beta2) / (1 - beta2**step)
                p.data -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * p.data)


def counted(kind, function):
    return lambda *arguments: CALLS.update([kind]) or function(*arguments)


def accumulate(x, grad, total):
    assert (x.is_contiguous(), grad.is_contiguous(), total.dtype) == (True, True, torch.float32)
    total.addmm_(grad.float().T, x.float())


def stand_in_modules():
    persistent = counted("persistent", lambda x, gain, bias, eps, _: F.layer_norm(x, gain.shape, gain, bias, eps))
    contents = {name: {} for name in ("apex", "amp_C", "fused_layer_norm_cuda", "fast_layer_norm")} | {
        "apex.optimizers": {"FusedAdam": FusedAdam},
        "apex.normalization.fused_layer_norm": {
            "fused_layer_norm_affine": counted("norm", lambda x, g, b, shape, eps: F.layer_norm(x, shape, g, b, eps)),
            "fused_rms_norm_affine": counted("norm", lambda x, g, shape, eps: F.rms_norm(x, shape, g, eps)),
        },
        "apex.contrib.layer_norm.layer_norm": {"FastLayerNormFN": SimpleNamespace(apply=persistent)},
        "fused_weight_gradient_mlp_cuda": {"wgrad_gemm_accum_fp32": counted("accumulation", accumulate)},
    }
    modules = {name: ModuleType(name) for name in contents}
    for key, module in modules.items():
        vars(module).update(contents[key], __spec__=ModuleSpec(key, None))
    return modules


def install_stand_in(world=None):
    sys.modules.update(stand_in_modules())
    apex.PERSISTENT_SIZES = (32,)


@pytest.mark.parametrize(
    ("model", "layout"),
    [(GPT2 | {"persist_layer_norm": True}, {}), (LLAMA | MIXTRAL, {"tensor": 2, "expert": 2, "data": 2})],
    ids=["gpt2", "mixtral"],
)
def test_apex_gives_the_same(model, layout):
    size = {"micro_batch_size": 4}
    reference = observe(small_config(model, train=size))
    assert min(reference.norms) > 1  # so that clipping acts
    assert_parity(observe(small_config(model, layout, size | APEX), install_stand_in), reference)


def kernels_of_a_step(world, config):
    install_stand_in()
    trainer = randomised_trainer(world, config)
    trainer.update(trainer.compute_gradients(1, share_of_batch(world, config, 1)), 0.01)
    return set(CALLS)


@pytest.mark.parametrize(
    ("model", "train", "kernels"),
    [
        ({}, {}, set()),
        ({}, APEX, {"norm", "adam", "accumulation"}),
        ({"persist_layer_norm": True}, APEX, {"persistent", "adam", "accumulation"}),
        ({"persist_layer_norm": True, "hidden_size": 16}, APEX, {"norm", "adam", "accumulation"}),
    ],
    ids=name,
)
def test_an_installed_apex_is_used_only_when_asked_for(model, train, kernels):
    config = small_config(GPT2 | model, train=train)
    assert run_ranks(config.parallel, kernels_of_a_step, config) == [kernels]


def test_a_run_says_its_kernels_and_may_change_them(train, tamper, monkeypatch):
    assert "Kernels PyTorch's" in train("whole").out
    train("halves", "train.stop_at=3")
    tamper(install_stand_in)
    monkeypatch.setattr(run, "check_kernels", lambda config, on_gpus: None)
    assert (
        "Kernels Apex's fused norm, SDPA, Apex's gradient accumulation, Apex's FusedAdam"
        in train("halves", "train.kernels=apex").out
    )
    assert column("halves") == pytest.approx(column("whole"), rel=1e-5)
    assert_tensors_agree(stored_tensors("halves", 6), stored_tensors("whole", 6))


def with_a_norm_that_ignores_epsilon(world):
    install_stand_in()
    norms = sys.modules["apex.normalization.fused_layer_norm"]
    norms.fused_rms_norm_affine = lambda x, gain, shape, epsilon: F.rms_norm(x, shape, gain)


def with_an_accumulation_that_overwrites(world):
    install_stand_in()
    sys.modules["fused_weight_gradient_mlp_cuda"].wgrad_gemm_accum_fp32 = lambda x, y, total: total.copy_(y.T @ x)


def with_an_optimizer_for_another_gpu(world):
    def step(self):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nand advice")

    install_stand_in()
    if world.rank == 1:
        FusedAdam.step = step


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (with_a_norm_that_ignores_epsilon, "Apex's fused norm differs from its definition"),
        (with_an_accumulation_that_overwrites, "Apex's gradient accumulation differs from its definition: its result"),
        (with_an_optimizer_for_another_gpu, "Apex's FusedAdam fails with RuntimeError: CUDA error: no kernel image"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_faulty_kernel_on_any_rank_stops_the_run_before_step_1(train, tamper, monkeypatch, fault, message):
    tamper(fault)
    monkeypatch.setattr(run, "check_kernels", lambda config, on_gpus: None)
    result = train("run", "train.kernels=apex", "parallel.data=2", ok=False)
    assert message in result.err
    assert "set train.kernels=torch" in result.err
    assert "step 1" not in result.out


@pytest.mark.parametrize(
    ("installed", "message"),
    [([], "apex, amp_C"), (["apex"], "and amp_C, fused_layer_norm_cuda"), (list(stand_in_modules()), "need a GPU")],
    ids=["nothing", "the web toolkit of that name", "NVIDIA's"],
)
def test_apex_is_refused_where_it_cannot_run(train, monkeypatch, installed, message):
    monkeypatch.setattr(apex, "find_spec", lambda module: module in installed or None)
    assert message in train("run", "train.kernels=apex", ok=False).err
