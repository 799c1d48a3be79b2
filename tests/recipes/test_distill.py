"""`recipe=distill` against a few lines of PyTorch on two transformers models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from shardwright.data.loader import Loader
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.launch import command
from shardwright.launch.run import plan_start
from shardwright.models import loss as chunked
from shardwright.registry import RECIPES
from shardwright.tools import convert, plan, verify
from tests.convert.families import edit_config, reload, save_model
from tests.recipes.support import assert_step_matches, micro_batches_of, planned, save_gradients
from tests.recipes.test_finetune import RECORDS, theirs
from tests.support import (
    ANY_LENGTH,
    FOUR_MICRO_BATCHES,
    SMALL_RUN,
    assert_identical,
    assert_tensors_agree,
    checkpoints,
    column,
    make_documents,
    stored_tensors,
)

T, W = 2.0, 0.7
MIX = f"+recipe_options.temperature={T}", f"+recipe_options.kl_weight={W}"
SIZES = "train.seq_length=96", "train.global_batch_size=4", "train.micro_batch_size=1"
DISTILL = "recipe=distill", "+recipe_options.teacher=teacher"
TEACHER = "model.init_method_std=0.3", "model.hidden_size=64", "train.steps=1"


def losses(student, teacher, ids, counted):
    """The sums of the loss, the cross-entropy and the KL. The teacher gives no probability to tokens that it lacks."""
    ours = student(ids[None, :-1]).logits[0][counted]
    teachers = teacher(ids[None, :-1]).logits[0][counted][:, : ours.shape[1]]
    log_ours, log_teachers = (ours / T).log_softmax(1)[:, : teachers.shape[1]], (teachers / T).log_softmax(1)
    kl = F.kl_div(log_ours, log_teachers, log_target=True, reduction="sum")
    cross_entropy = F.cross_entropy(ours, ids[1:][counted], reduction="sum")
    return torch.stack([(1 - W) * cross_entropy + W * T**2 * kl, cross_entropy, kl])


def reference(student, teacher, examples):
    student, teacher = reload(student).requires_grad_(), reload(teacher)
    means = sum(losses(student, teacher, *example) for example in examples) / sum(c.sum() for _, c in examples)
    means[0].backward()
    save_gradients(student, "reference")
    return means.tolist()


def text_examples(start):
    (batch,) = Loader(4, 4, 300).batches(RECIPES.of(start.config).training_samples(start.blend), [0])
    ids = torch.cat([torch.from_numpy(batch.tokens[0]), torch.from_numpy(batch.labels[0, -1:])]).T
    return [(sample, torch.ones(len(sample) - 1, dtype=torch.bool)) for sample in ids]


def layout(text):
    return [setting if "." in setting else f"parallel.{setting}" for setting in text.split()]


@pytest.mark.parametrize(
    ("student", "teacher", "teacher_vocabulary", "layouts"),
    [
        (
            "gemma2",  # Both soft-cap their logits, and tie their output layer.
            "gemma2",
            450,
            [
                "",
                "tensor=2 sequence=true pipeline=2",
                "pipeline=2 virtual_pipeline=2 context=2",
                "tensor=2 model.embedding_split=hidden",
                "tensor=2 sequence=true model.embedding_split=replicated",
            ],
        ),
        ("llama", "qwen3_5", 302, ["tensor=2 model.make_vocab_size_divisible_by=8", "data=2 shard=full pipeline=2"]),
        ("mixtral", "qwen3_moe", 320, ["expert=2 model.moe_aux_loss_coeff=0"]),
    ],
)
def test_the_loss_and_every_gradient_equal_plain_pytorch(
    student, teacher, teacher_vocabulary, layouts, call, monkeypatch, tokenizer, text
):
    save_model(student, Path("student"), tokenizer, vocab_size=320)
    save_model(teacher, Path("teacher"), tokenizer, vocab_size=teacher_vocabulary, hidden_size=48)
    settings = *DISTILL, "init_from=student", f"data.path={text}", *SIZES, *MIX
    wanted = reference("student", "teacher", text_examples(planned(call, monkeypatch, *settings)))
    for sizes in layouts:
        assert_step_matches(planned(call, monkeypatch, *settings, *layout(sizes)), "reference", wanted[0])
    assert call(command.main, *settings, *layout(layouts[-1]), "run.dir=run", "train.steps=1").code == 0
    logged = [column("run", key)[0] for key in ("loss", "recipe/cross_entropy", "recipe/kl")]
    assert logged == pytest.approx(wanted, rel=1e-5)


def test_conversations_count_only_answers_and_take_the_teachers_template(call, monkeypatch, chat_tokenizer, chats):
    save_model("llama", Path("student"), chat_tokenizer, vocab_size=302)
    save_model("qwen3", Path("teacher"), chat_tokenizer, vocab_size=302)
    Path("student/tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    settings = *DISTILL, "init_from=student", f"data.path={chats}", "+recipe_options.conversations=true", *SIZES, *MIX
    numbers = [number for batch in micro_batches_of(planned(call, monkeypatch, *settings)) for number in batch]
    examples = [theirs("teacher", RECORDS[number]) for number in numbers]
    wanted = reference("student", "teacher", [(torch.tensor(ids), torch.tensor(c[1:]).bool()) for ids, c in examples])
    start = planned(call, monkeypatch, *settings, "parallel.context=2", "parallel.pipeline=2")
    assert_step_matches(start, "reference", wanted[0])


def small_chunks(world):
    chunked.CHUNK_TOKENS = 24


def test_chunks_stages_a_resume_and_another_layout_give_the_same_run(train, trained, tamper):
    trained("teacher", *TEACHER)
    stages = "stages=[{steps:3},{steps:3,train:{seq_length:32}}]"
    settings = [*ANY_LENGTH, *DISTILL, *MIX, stages, FOUR_MICRO_BATCHES, "optim.z_loss=0.01"]
    train("whole", settings=settings)
    tamper(small_chunks)
    train("run", "parallel.tensor=2", "train.stop_at=2", settings=settings)
    train("run", "parallel.data=2", "parallel.shard=full", settings=settings)
    for key in ("loss", "grad_norm", "recipe/kl", "recipe/cross_entropy"):
        assert column("run", key) == pytest.approx(column("whole", key), rel=2e-5)
    assert_tensors_agree(stored_tensors("run", 6), stored_tensors("whole", 6))


def test_without_the_kl_it_is_pretraining_and_with_only_the_kl_the_z_loss_still_acts(train, trained):
    trained("teacher", *TEACHER)
    one_step = "train.steps=1", "optim.z_loss=0.1"
    train("plain", *one_step)
    train("none", *DISTILL, *one_step, "+recipe_options.kl_weight=0")
    assert_identical(stored_tensors("none", 1), stored_tensors("plain", 1))
    itself = "init_from=teacher", *DISTILL, "+recipe_options.kl_weight=1", *TEACHER
    train("itself", *itself)
    train("with_z", *itself, "optim.z_loss=0.1")
    assert column("itself", "grad_norm")[0] < 1e-5 < 0.1 < column("with_z", "grad_norm")[0]


def test_a_runs_health_is_judged_by_its_cross_entropy(train, trained):
    trained("teacher", *TEACHER)
    train("run", *DISTILL, *MIX, "train.steps=1")
    counters = json.loads(Path("run/checkpoints/step_00000001/checkpoint.json").read_text())["counters"]
    assert counters["first_loss"] == column("run", "recipe/cross_entropy")[0] != column("run")[0]


def test_a_teacher_is_pinned_to_one_checkpoint_and_a_changed_one_is_refused(train, planned, tokenizer):
    train("teacher", "train.stop_at=1")
    train("run", *DISTILL, "train.stop_at=1")
    train("teacher", "train.stop_at=4", "checkpoint.every=1", "checkpoint.keep=1")
    assert checkpoints("teacher")[0] == "step_00000001"
    assert "step_00000002" not in checkpoints("teacher")
    start = planned("run", *DISTILL)
    assert start.config.companions[0].path.endswith("step_00000001")
    shutil.rmtree("teacher/checkpoints/step_00000001")
    assert "has other weights than the run has used" in planned("run", *DISTILL)
    with pytest.raises(ValueError, match="no longer has the weights"):  # as a requeued job, whose config is resolved
        plan_start(start.config, print)

    shutil.rmtree("teacher")
    assert "If it has moved, name its new place" in planned("run", *DISTILL)
    save_model("mistral", Path("teacher"), tokenizer)
    train("other", *DISTILL, "train.stop_at=1")
    edit_config(Path("teacher"), sliding_window=3)
    assert "has another config" in planned("other", *DISTILL)


def test_bad_input_is_refused_and_a_new_student_takes_the_teachers_tokenizer(trained, planned, tmp_path):
    trained("teacher", *TEACHER)
    (other := tmp_path / "other").mkdir()
    train_tokenizer(make_documents(60, seed=1), 300).save(other)
    assert "has another tokenizer than the run" in planned("run", *DISTILL, f"data.tokenizer={other}")
    assert "recipe_options.teacher" in planned("run", "recipe=distill")
    assert "are options for conversations" in planned("run", *DISTILL, "+recipe_options.drop_long=true")
    start = planned("run", *DISTILL, settings=[setting for setting in SMALL_RUN if "vocab" not in setting])
    assert start.config.model.vocab_size == start.dataset.tokenizer.vocab_size == 300


def test_it_is_verified_planned_and_named_in_the_model_card(train, trained, call):
    trained("teacher", *TEACHER)
    result = call(verify.main, "+exp=tiny", *DISTILL, "train.seq_length=16", "parallel.tensor=2")
    assert (result.code, result.err) == (0, "")
    assert call(plan.main, "+exp=tiny", *DISTILL, "--gpus=1").code == 0
    train("run", *DISTILL, "train.steps=1")
    assert call(convert.main, "run", "out", "--to=hf", "--no-verify").code == 0
    assert "teacher: teacher" in Path("out/README.md").read_text()
