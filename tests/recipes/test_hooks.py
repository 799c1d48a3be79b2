"""A recipe's transform of the spec, its frozen companions, and its loss's denominator and metrics."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

from shardwright.convert.load import load_model
from shardwright.convert.source import open_model
from shardwright.launch.inherit import resolve_models
from shardwright.launch.machine import fit_to_machine
from shardwright.plan.command import completed
from shardwright.plan.search import estimate
from shardwright.plan.trace import Traces
from shardwright.tools import batch, convert, generate, plan, verify
from tests.launch.test_plan import H100S, composed
from tests.support import FOUR_LAYERS, FOUR_MICRO_BATCHES, assert_tensors_agree, column, stored_tensors

pytestmark = pytest.mark.usefixtures("forget")
PLUGIN = "plugins=[hooks]"
SHARP = "model.init_method_std=0.3"
TEACHER = SHARP, FOUR_LAYERS, "model.hidden_size=64", "train.steps=1", "model.share_embeddings_and_output_weights=true"
TAUGHT = PLUGIN, SHARP, "recipe=taught", FOUR_MICRO_BATCHES


def model_in(run):
    return load_model(open_model(run), torch.device("cpu"))


def test_the_loss_its_metric_and_its_gradient_equal_plain_pytorch(train, trained, call):
    trained("teacher", *TEACHER)
    train("run", *TAUGHT, "optim.lr=0", "train.steps=1")
    lines = call(batch.main, "run", "--step=1", "--json").out.splitlines()
    ids = torch.tensor([json.loads(line)["tokens"] for line in lines]).T
    student, teacher = model_in("run").requires_grad_(), model_in("teacher")
    ours, theirs = (model.output(model.hidden(ids[:-1])).log_softmax(-1) for model in (student, teacher))
    weights = 0.25 + ids[1:] % 3
    kl = ((theirs.exp() * (theirs - ours)).sum(-1) * weights).sum() / weights.sum()
    loss = kl + F.nll_loss(ours.flatten(0, 1), ids[1:].flatten(), reduction="sum") / weights.sum()
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(student.parameters()))]).norm()
    logged = [column("run", key)[0] for key in ("recipe/kl", "loss", "grad_norm")]
    assert logged == pytest.approx([kl.item(), loss.item(), norm.item()], rel=1e-5)
    assert not any("layers.3" in name for name in stored_tensors("run", 1))  # only the teacher has that layer


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2"], ["parallel.context=2"]),
        (["parallel.data=2", "parallel.shard=full"], ["parallel.data=2", "parallel.shard=full", "parallel.pipeline=2"]),
    ],
    ids=["split", "fsdp"],
)
def test_a_companion_gives_the_same_run_on_any_layout_and_after_a_resume(train, trained, first, second):
    trained("teacher", *TEACHER)
    train("whole", *TAUGHT)
    train("run", *TAUGHT, *first, "train.stop_at=3")
    train("run", *TAUGHT, *second)
    for key in ("loss", "grad_norm", "recipe/kl"):
        assert column("run", key) == pytest.approx(column("whole", key), rel=2e-5)
    assert_tensors_agree(stored_tensors("run", 6), stored_tensors("whole", 6))


def test_a_companion_is_verified_and_planned(trained, call):
    trained("teacher", *TEACHER)
    small = "+exp=tiny", PLUGIN, "train.seq_length=16", "moe=mixtral"
    layout = "parallel.pipeline=2", "parallel.virtual_pipeline=2", "parallel.expert=2"
    result = call(verify.main, *small, "recipe=taught", *layout)
    assert (result.code, result.err) == (0, "")

    def planned(*recipe):
        config = composed(call, ["+exp=tiny", PLUGIN, "model.vocab_size=300", "parallel.data=1", *recipe])
        return estimate(fit_to_machine(completed(resolve_models(config, ()), H100S), 1, 1), H100S, Traces((9, 0)))

    alone, taught = planned(), planned("recipe=taught")
    assert taught.memory.weights - alone.memory.weights == sum(2 * p.numel() for p in model_in("teacher").parameters())
    assert taught.memory.optimizer == alone.memory.optimizer
    assert taught.timing.seconds > alone.timing.seconds
    assert call(plan.main, "+exp=tiny", PLUGIN, "recipe=taught", "model.vocab_size=300", "--gpus=2").code == 0


def test_a_companion_that_does_not_fit_or_has_changed_is_refused(train, trained):
    trained("teacher", *TEACHER)
    error = train("run", *TAUGHT, "model.num_layers=8", "parallel.pipeline=8", ok=False).err
    assert re.search(r"for the recipe's teacher \(.*\), parallel.pipeline=8 leaves a stage without a layer", error)
    train("run", *TAUGHT, "train.stop_at=2")
    shutil.move("teacher", "moved")
    train("teacher", *TEACHER, "seed=7")  # It has the same path, shape and step.
    assert "has other weights than the run has used" in train("run", *TAUGHT, ok=False).err
    train("run", *TAUGHT, "+recipe_options.teacher=moved")
    assert "fills in `companions` by itself" in train("other", "+companions=null", ok=False).err


def test_a_denominator_leaves_the_auxiliary_losses_as_they_are(train):
    model = "moe=mixtral", "model.moe_aux_loss_coeff=1", "model.mtp_num_layers=1", "train.steps=2"
    train("usual", *model)
    train("doubled", *model, PLUGIN, "recipe=doubled", "parallel.data=2")
    for key in ("loss", "grad_norm", "mtp_loss"):
        assert column("doubled", key) == pytest.approx(column("usual", key), rel=1e-5)


def test_mistakes_in_a_recipe_are_named(train):
    assert "which the recipe's `metrics` must list" in train("run", PLUGIN, "recipe=undeclared", ok=False).err
    assert "may change what each layer is, but not" in train("other", PLUGIN, "recipe=shorten", ok=False).err


def test_a_transform_of_a_late_layer_is_verified_and_planned(call):
    late = "+exp=llama_1b", PLUGIN, "recipe=adapt", "+recipe_options.layer=9"
    result = call(verify.main, *late)
    assert (result.code, result.err) == (0, "")
    assert "num_layers" not in result.out
    assert call(plan.main, *late, "--gpus=1").code == 0


def test_a_mixer_from_a_transform_must_keep_documents_apart(train, trained):
    leaky = PLUGIN, "recipe=leaky"
    error = train("run", *leaky, "model.reset_attention_mask=true", ok=False).err
    assert "the mixer Leaky does not keep documents apart" in error
    train("teacher", *leaky, "train.steps=1")
    trained("base", SHARP)
    error = train("run", PLUGIN, "recipe=taught_chat", "init_from=base", ok=False).err
    assert "the mixer Leaky has no document masks" in error


def test_a_transformed_model_trains_resumes_and_opens_as_it_was_trained(train, trained, call, forget):
    trained("base", SHARP)
    adapt = PLUGIN, "init_from=base", "recipe=adapt", "+recipe_options.window=2"
    train("whole", *adapt)
    train("run", *adapt, "parallel.tensor=2", "parallel.pipeline=2", "train.stop_at=3")
    train("run", *adapt)
    assert column("run") == pytest.approx(column("whole"), abs=1e-5)
    before, after = stored_tensors("base", 6), stored_tensors("run", 6)
    weights = [name for name in after if name.startswith("weight/")]
    changed = [name for name in weights if name not in before or not torch.equal(before[name], after[name])]
    assert changed == ["weight/decoder.layers.1.attention.adapter"]

    # A later run with another recipe has the window and the adapter too.
    train("next", PLUGIN, "init_from=run", "optim.lr=0", "train.steps=1")
    assert column("next", "val_loss") == pytest.approx(column("run", "val_loss")[-1:], rel=1e-6)
    assert [layer.model.sliding_window for layer in model_in("next").spec.layers] == [None, 2]
    train("again", PLUGIN, "init_from=run", "recipe=window", "+recipe_options.layer=0", "train.steps=1")
    train("twice", PLUGIN, "init_from=again", "recipe=window", "+recipe_options.layer=1", "train.stop_at=1")
    changed_weight = "+recipe_options.weight=0.5", "run.allow_changes=true"
    train("twice", PLUGIN, "init_from=again", "recipe=window", "+recipe_options.layer=1", *changed_weight)
    assert [layer.model.sliding_window for layer in model_in("twice").spec.layers] == [3, 3]
    assert "model.transforms" in call(convert.main, "run", "out", "--to=hf").err
    forget()
    assert "needs a plugin for recipe=adapt" in call(generate.main, "next").err
