"""Every kernel against its definition, on the CPU. tests/gpu does that on a GPU, and tests/cuda runs each on a mock."""

import re
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.errors import RankError
from shardwright.kernels import fla, flash4, flex, table
from shardwright.kernels.table import TABLE, Target, choose
from shardwright.launch.local import run_ranks
from shardwright.models import attention, loss, norms, rope
from shardwright.models.ffn import dense
from shardwright.models.ffn.moe import expert_matmul
from shardwright.parallel import gradients
from shardwright.training import kernels_in_use
from shardwright.training.kernel_check import OPTIONAL_CASES
from shardwright.training.kernels_in_use import describe_kernels
from shardwright.verify.emulation.cpu_forms import _OUR_FORMS
from shardwright.verify.parity import randomised_trainer
from tests.kernels.cases import CASES, KERNELS, assert_matches_its_definition, results
from tests.kernels.test_apex import stand_in_modules
from tests.kernels.test_flex import use_tiles_on_the_cpu
from tests.models.test_delta_rule import token_by_token
from tests.observe import share_of_batch
from tests.options import EXPLICIT, MIXTRAL
from tests.support import GPT2, LLAMA, ROOT, small_config

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
H100 = Target((9, 0), torch.bfloat16)
FLASH = H100._replace(flash4=True)
WIDE_HEADS = {"kv_channels": 128}


class MixedAddmm(TorchDispatchMode):
    """PyTorch has `mm` and `addmm` with another dtype for the result only on a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.mm.dtype:
            return (args[0].double() @ args[1].double()).to(args[2])
        if operator is not torch.ops.aten.addmm.dtype_out:
            return operator(*args, **(kwargs or {}))
        return kwargs["out"].copy_(args[0] + args[1].double() @ args[2].double())


def scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype):
    return _OUR_FORMS[torch.ops.aten._scaled_grouped_mm.default](a, b, scale_a, scale_b, offs).to(out_dtype)


def as_in_fla(query, key, value, log_decay, beta, **_):
    """The recurrence with fla's layout. It knows nothing of documents. tests/cuda runs the real kernels."""
    inputs = query, key, value, log_decay.view(*beta.shape, -1), beta
    output, state = token_by_token(*(x.transpose(0, 1).float() for x in inputs), torch.zeros(beta.shape[1], 1).bool())
    return output.transpose(0, 1).to(value.dtype), state


@pytest.fixture
def libraries_of_a_gpu(monkeypatch):
    use_tiles_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(flash4, "_compiled", flex._compiled)
    monkeypatch.setattr(fla, "_kernel", lambda decays_by_channel: as_in_fla)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
    for key, module in stand_in_modules().items():
        monkeypatch.setitem(sys.modules, key, module)


def check(kernel, dtype):
    if not kernel.startswith("cuBLAS"):
        return assert_matches_its_definition(kernel, dtype)
    with MixedAddmm():
        assert_matches_its_definition(kernel, dtype)


def test_every_entry_has_a_case():
    assert sorted(CASES) == sorted(kernel.name for kernel in TABLE)
    assert sorted(OPTIONAL_CASES) == sorted(kernel.name for kernel in TABLE if kernel.is_optional)


@pytest.mark.parametrize(
    ("kernel", "dtype"), [(key, dtype) for key, case in CASES.items() for dtype in case.dtypes], ids=str
)
def test_a_kernel_gives_its_definitions_values_and_gradients(kernel, dtype, libraries_of_a_gpu):
    check(kernel, dtype)


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.1 * grad


@pytest.mark.parametrize("fault", [lambda y: 1.1 * y, WrongGradient.apply], ids=["value", "gradient"])
@pytest.mark.parametrize(
    ("module", "definition", "kernel"),
    [
        (norms, "normalize", "PyTorch's norm"),
        (attention, "explicit_attention", "SDPA"),
        (expert_matmul, "expert_matmul", "grouped matmul"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_a_definition_is_noticed(module, definition, kernel, fault, monkeypatch):
    sound = getattr(module, definition)
    monkeypatch.setattr(module, definition, lambda *args: fault(sound(*args)))
    with pytest.raises(AssertionError, match="differs from its definition"):
        check(kernel, torch.bfloat16)


def test_a_weight_gradient_that_is_rounded_to_16_bits_is_noticed(monkeypatch):
    monkeypatch.setattr(gradients, "add_matmul", lambda total, a, b: total.add_((a @ b).bfloat16()))
    with pytest.raises(AssertionError, match="differs from its definition"):
        check("cuBLAS gradient accumulation", torch.bfloat16)


def planted(*_):
    raise ZeroDivisionError("planted")


DEFINITIONS = {
    "loss": (loss.ChunkCrossEntropy, "compute"),
    "RoPE": (rope.Rope, "apply"),
    "SwiGLU": (dense.Activation, "apply"),
    "weight gradient": (gradients, "add_matmul"),
}


def step_with_a_fault(world, config, definition):
    setattr(*DEFINITIONS[definition], planted)
    randomised_trainer(world, config).compute_gradients(1, share_of_batch(world, config, 1))


@pytest.mark.parametrize("definition", DEFINITIONS)
def test_a_step_on_the_cpu_in_fp32_runs_the_definition(definition):
    config = small_config(LLAMA | {"num_layers": 1})
    with pytest.raises(RankError, match="planted"):
        run_ranks(config.parallel, step_with_a_fault, config, definition)


def test_nothing_but_the_table_asks_which_device_computes():
    files = [*(ROOT / "models").rglob("*.py"), *(ROOT / "shardwright/kernels").glob("*.py")]
    modules = ["buffered_embedding", "buffered_linear", "collectives", "exact_sums", "gradients", "layers"]
    files += [ROOT / f"shardwright/parallel/{module}.py" for module in modules]
    asking = {
        (path.name, line.split()[0])
        for path in files
        for line in path.read_text().splitlines()
        if re.search(r"is_cpu|is_cuda|device\.type|device_capability", line)
    }
    # The router turns off the device's autocast, and fp8 is refused on an older GPU.
    assert asking == {("table.py", "gpu"), ("router.py", "with"), ("fp8.py", "if")}


@pytest.mark.parametrize(
    ("at", "options", "mask", "dropout", "kernel"),
    [
        (H100, {}, "plain", False, "SDPA"),
        (H100, {}, "plain", True, "flex attention"),
        (H100, {}, "dense", True, None),
        (H100._replace(gpu=None), {}, "plain", True, None),
        (H100._replace(exact=True), {}, "learned rule", False, "SDPA with a dense mask"),
        (H100, {}, "rule", False, "flex attention"),
        (H100, {}, "learned rule", False, "flex attention"),
        (FLASH, WIDE_HEADS, "rule", False, "FlashAttention 4"),
        (FLASH._replace(gpu=(10, 0)), WIDE_HEADS, "rule", False, "FlashAttention 4"),
        (FLASH, WIDE_HEADS, "plain", False, "SDPA"),
        (FLASH, WIDE_HEADS, "rule", True, "flex attention"),
        (FLASH, WIDE_HEADS | {"attention_sinks": True}, "rule", False, "flex attention"),
        (FLASH, {}, "rule", False, "flex attention"),
        (FLASH._replace(exact=True), WIDE_HEADS, "rule", False, "flex attention"),
        (FLASH._replace(gpu=(8, 0)), WIDE_HEADS, "rule", False, "flex attention"),
        (H100, {}, "rule", True, "flex attention"),
        (H100, {}, "dense", False, "SDPA with a dense mask"),
        (H100._replace(gpu=(7, 5)), {}, "rule", False, "SDPA with a dense mask"),
        (H100._replace(gpu=None), {}, "rule", False, "SDPA with a dense mask"),
        (H100, EXPLICIT, "rule", False, None),
        (H100, {"onnx_safe": True}, "plain", False, None),
    ],
)
def test_which_attention_runs(at, options, mask, dropout, kernel):
    assert choose("attention", at, small_config(GPT2 | options).model, mask, dropout) == KERNELS.get(kernel)


@pytest.mark.parametrize(
    ("at", "triton", "mixer", "said"),
    [
        (H100, "3.7.1", "gated_delta_net", "fla's Gated DeltaNet"),
        (
            H100,
            "3.6.0",
            "gated_delta_net",
            "unfused delta rule (on Hopper, fla needs Triton 3.7.1 or later, and this is",
        ),
        (H100, "3.6.0", "kda", "fla's KDA"),
        (H100._replace(gpu=(10, 0)), "3.6.0", "gated_delta_net", "fla's Gated DeltaNet"),
        (H100._replace(exact=True), "3.9.0", "kda", "unfused delta rule (fla tunes its kernels on each rank"),
        (H100._replace(dtype=torch.float32), "3.9.0", "kda", "unfused delta rule (fla needs 16 bits)"),
    ],
)
def test_the_line_kernels_says_why_fla_does_not_run(at, triton, mixer, said, monkeypatch):
    monkeypatch.setattr(fla, "obstacle", fla.obstacle.__wrapped__)
    monkeypatch.setattr(fla, "version", lambda package: triton)
    monkeypatch.setattr(kernels_in_use, "target_of", lambda *_: at)
    assert said in describe_kernels(small_config(LLAMA | {"layer_pattern": [mixer, "gqa"]}), torch.device("cpu"))


def test_a_b200s_garbage_does_not_reach_the_gradient_of_an_idle_expert(monkeypatch):
    grouped_mm = F.grouped_mm

    def with_garbage(x, weights, offs):
        is_idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        result = grouped_mm(x, weights, offs=offs)
        return result.masked_fill(is_idle[:, None, None], torch.nan) if result.ndim == 3 else result

    monkeypatch.setattr(F, "grouped_mm", with_garbage)
    assert results("grouped matmul", torch.bfloat16, "cpu")["weights"].isnan().any()
    for gpu in ((10, 0), (10, 3), (12, 0)):
        check(choose("experts", H100._replace(gpu=gpu), (48, 32), 24).name, torch.bfloat16)


def kernels_of_a_step(world, configs):
    """Return each config's kernels twice: as the line `Kernels` names them, and as they are called."""
    called, pairs = set(), []

    def spied(kernel):
        return kernel._replace(function=lambda *args, **cast: called.add(kernel.name) or kernel.function(*args, **cast))

    table.TABLE = tuple(kernel if kernel.function is flex.attention else spied(kernel) for kernel in TABLE)
    for config in configs:
        called.clear()
        randomised_trainer(world, config).compute_gradients(1, share_of_batch(world, config, 1))
        pairs.append((set(describe_kernels(config, world.device).split(", ")) & KERNELS.keys(), set(called)))
    return pairs


def test_the_line_kernels_names_those_that_run():
    models = [GPT2, LLAMA | EXPLICIT, GPT2 | {"onnx_safe": True}, LLAMA | MIXTRAL]
    models += [GPT2 | {"sliding_window": window} for window in (15, 16)]  # the second is the sequence's length
    configs = [small_config(model | {"num_layers": 1}, train={"micro_batch_size": 8}) for model in models]
    configs.append(replace(configs[3], train=replace(configs[3].train, precision="fp8")))
    (pairs,) = run_ranks(configs[0].parallel, kernels_of_a_step, configs)
    assert [said for said, _ in pairs] == [called for _, called in pairs]
    assert [len(said) for said, _ in pairs] == [2, 1, 0, 2, 2, 2, 4]
    assert pairs[4] != pairs[5]
