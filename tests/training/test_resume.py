import json
import shutil
from pathlib import Path

import pytest
import torch

from shardwright.models.init import Initializer
from shardwright.stored.checkpoint import open_checkpoint
from tests.support import (
    ANY_DEPTH,
    FOUR_LAYERS,
    FOUR_MICRO_BATCHES,
    assert_identical,
    assert_tensors_agree,
    checkpoints,
    column,
    rows,
    status,
    stored_tensors,
)

DROPOUT = ["model.hidden_dropout=0.1", "model.attention_dropout=0.1", "model.ffn_dropout=0.1"]
GPT2 = [
    "model.normalization=layernorm",
    "model.activation=gelu",
    "model.position_embedding_type=learned_absolute",
    "model.bias=true",
]
TENSOR, PIPELINE, DATA = "parallel.tensor=2", "parallel.pipeline=2", "parallel.data=2"
SEQUENCE, INTERLEAVED = "parallel.sequence=true", "parallel.virtual_pipeline=2"


def record(run):
    return [[row[key] for key in ("step", "loss", "grad_norm", "lr", "tokens")] for row in rows(run)]


def of_kind(tensors, kind):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(f"{kind}/")}


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [TENSOR],
        [PIPELINE, DATA, FOUR_MICRO_BATCHES, *GPT2],
        [TENSOR, SEQUENCE, PIPELINE, INTERLEAVED, FOUR_LAYERS],
        [DATA, "train.precision=bf16"],
    ],
    ids=" ".join,
)
def test_six_steps_equal_three_and_three_bit_for_bit(train, settings):
    train("whole", *DROPOUT, *settings)
    train("halves", *DROPOUT, *settings, "train.stop_at=3")
    assert status("halves") == ("stopped", 3)
    train("halves", *DROPOUT, *settings)
    assert status("halves") == ("finished", 6)
    assert record("halves") == record("whole")
    assert column("halves", "val_loss")[-1] == column("whole", "val_loss")[-1] > 0
    assert_identical(stored_tensors("halves", 6), stored_tensors("whole", 6))


@pytest.mark.parametrize("model", [["model.share_embeddings_and_output_weights=false"], GPT2], ids=["llama", "gpt2"])
def test_a_run_goes_on_through_a_chain_of_layouts(train, model):
    """The run stops in the warm-up, at its end and in the decay."""
    model = [*model, FOUR_LAYERS]
    train("whole", *model)
    layouts = [
        [TENSOR],
        [PIPELINE, DATA, FOUR_MICRO_BATCHES],
        ["parallel.data=4", "train.micro_batch_size=1", "model.make_vocab_size_divisible_by=7"],
        [TENSOR, SEQUENCE, PIPELINE, INTERLEAVED, DATA, FOUR_MICRO_BATCHES],
        ["parallel.pipeline=3"],
        [],
    ]
    for step, layout in enumerate(layouts, 1):
        train("chain", *model, *layout, f"train.stop_at={step}")
    assert column("chain") == pytest.approx(column("whole"), abs=1e-5)
    assert column("chain", "val_loss")[-1] == pytest.approx(column("whole", "val_loss")[-1], abs=1e-5)
    assert column("chain", "lr") == column("whole", "lr")
    ours, theirs = stored_tensors("chain", 6), stored_tensors("whole", 6)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert_tensors_agree(of_kind(ours, kind), of_kind(theirs, kind), kind)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_state_crosses_layouts_exactly(train, precision):
    """A step that is passed over changes nothing, so what is saved after it is what was loaded."""
    same = [f"train.precision={precision}", "train.skip_steps=[4]"]
    train("run", *same, TENSOR, DATA, "train.stop_at=3")
    train("run", *same, PIPELINE, "parallel.data=4", FOUR_MICRO_BATCHES, "train.stop_at=4")
    saved = stored_tensors("run", 3)
    assert_identical(stored_tensors("run", 4), saved)
    assert all(not torch.equal(tensor, tensor.bfloat16().float()) for tensor in saved.values())
    assert saved["weight/embedding.words.weight"].shape == (300, 32)
    assert "weight/output.weight" not in saved


def test_resuming_twice_across_the_end_of_an_epoch(train, tmp_path):
    (tmp_path / "short.txt").write_text("".join(chr(33 + n * n % 89) for n in range(256)))  # 16 samples
    short = ["data.path=short.txt", "data.val_fraction=0", "model.vocab_size=257"]
    assert "3.00 epochs" in train("whole", *short).out
    train("parts", *short, "train.stop_at=1", "data.workers=1")
    train("parts", *short, "train.stop_at=2", "data.workers=3")
    train("parts", *short)
    assert record("parts") == record("whole")


def test_steps_after_the_last_checkpoint_keep_one_row_each(train, trained):
    trained("run", "checkpoint.every=3")
    expected = record("run")
    shutil.rmtree("run/checkpoints/step_00000006")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train("run")
    assert record("run") == expected


def test_a_finished_run_says_so_and_does_nothing(train, trained):
    trained("run")
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    assert "is finished at step 6" in train("run", TENSOR).out
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == before


def test_a_change_of_results_is_refused_with_the_difference(train, trained):
    trained("run", "train.stop_at=2")
    error = train("run", "optim.lr=0.5", "train.steps=8", "eval.every=1", ok=False).err
    assert "optim.lr was 0.01 and is now 0.5" in error
    assert "train.steps was 6 and is now 8" in error
    assert "eval.every" not in error
    assert status("run") == ("stopped", 2)

    assert "do not fit" in train("run", "model.num_layers=3", "run.allow_changes=true", ok=False).err
    assert "Changed: train.steps" in train("run", "optim.lr=0.5", "train.steps=8", "run.allow_changes=true").out
    assert status("run") == ("finished", 8)
    assert column("run", "lr")[-1] == pytest.approx(0.05)


def test_data_may_move_but_not_change(train, trained, text):
    trained("whole")
    trained("run", "train.stop_at=2")
    shutil.copy(text, "moved.jsonl")
    train("run", "data.path=moved.jsonl", "train.stop_at=4")
    assert record("run") == record("whole")[:4]
    with Path("moved.jsonl").open("a") as file:
        file.write(json.dumps({"text": "one more"}) + "\n")
    assert "the training data has other contents" in train("run", "data.path=moved.jsonl", ok=False).err


def test_a_fork_goes_on_with_the_optimizer_step_and_data(train, trained):
    trained("parent", "checkpoint.every=3")
    fork = "resume_from=parent/checkpoints/step_00000003"
    expected = record("parent")[3:]
    train("other", fork, "optim.lr=0.02")
    assert column("other")[0] == expected[0][1]
    assert column("other")[1] != expected[1][1]
    assert "nothing to do" in train("late", "resume_from=parent", ok=False).err

    train("fork", fork, "train.stop_at=4")
    shutil.rmtree("parent")  # the fork now stands on its own
    train("fork", fork)
    assert record("fork") == expected


def refuse_to_draw(world):
    Initializer.fill = None


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_init_from_takes_weights_shape_and_tokenizer_only(train, trained, tamper, precision):
    trained("base", "model.activation=gelu")
    tamper(refuse_to_draw)
    unchanged = [f"train.precision={precision}", "optim.lr=0", "train.steps=1"]
    train("run", "init_from=base", TENSOR, DATA, *unchanged, settings=ANY_DEPTH)
    assert column("run", "step") == [1]
    assert_identical(*(of_kind(stored_tensors(*place), "weight") for place in [("run", 1), ("base", 6)]))
    assert column("run", "val_loss")[0] == pytest.approx(column("base", "val_loss")[-1], rel=2**-7)
    assert "model.num_layers is 2 there" in train("x", "init_from=base", "model.num_layers=3", ok=False).err


def test_old_checkpoints_are_pruned(train):
    train("run", "checkpoint.every=1", "checkpoint.keep=3")
    assert checkpoints("run") == ["step_00000004", "step_00000005", "step_00000006"]


def test_init_from_keeps_the_rotary_base_unless_asked(train):
    train("base", "model.rotary_base=50", "train.steps=1")
    train("same", "init_from=base", "train.steps=1")
    train("longer", "init_from=base", "train.steps=1", "model.rotary_base=900", "train.seq_length=32")
    assert [open_checkpoint(Path(run)).config.model.rotary_base for run in ("same", "longer")] == [50, 900]


@pytest.mark.parametrize("key", ["init_from", "resume_from"])
def test_a_run_with_checkpoints_cannot_start_from_elsewhere(train, trained, key):
    trained("run", "train.stop_at=2", "checkpoint.every=1")
    error = train("run", f"{key}=run/checkpoints/step_00000001", "run.allow_changes=true", ok=False).err
    assert "has checkpoints of its own" in error


def test_the_record_of_a_run_whose_checkpoints_were_removed_is_kept(train, trained):
    trained("run")
    shutil.rmtree("run/checkpoints")
    assert "would overwrite its record" in train("run", ok=False).err
    assert (status("run"), len(rows("run"))) == (("finished", 6), 6)
