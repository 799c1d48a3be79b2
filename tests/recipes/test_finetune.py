"""`recipe=finetune` against transformers, which gets the same examples one at a time."""

import csv
import gzip
import json
import re
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from shardwright.data.cache import Cache
from shardwright.data.chat import Chat
from shardwright.data.packing import INDEX
from shardwright.launch import command
from shardwright.recipes import finetune as recipe
from shardwright.registry import RECIPES
from shardwright.tools import batch, convert, evaluate, plan, verify
from tests.convert.families import reload, save_model
from tests.data.test_documents import tar
from tests.recipes.support import (
    assert_step_matches,
    conversation,
    make_records,
    messages_of,
    micro_batches_of,
    planned,
    reference_step,
    write_records,
)
from tests.recipes.test_chat import TURNS
from tests.support import assert_identical, column, stored_tensors

RECORDS = make_records(60)
SIZES = ["train.seq_length=96", "train.global_batch_size=4", "train.steps=4", "optim.lr=0.01", "optim.eps=0.001"]
AUX, Z = 0.3, 0.05
SEQUENCE = ["parallel.tensor=2", "parallel.sequence=true"]


@pytest.fixture(scope="module")
def model(chat_tokenizer, tmp_path_factory):
    return cache(lambda case: save_model(case, tmp_path_factory.mktemp("model"), chat_tokenizer, vocab_size=302))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "chats.jsonl", RECORDS)


@pytest.fixture
def finetune(call, model, data):
    def finetune(name, *overrides, ok=True):
        arguments = ["recipe=finetune", f"init_from={model('llama')}", f"data.path={data}", f"run.dir={name}", *SIZES]
        result = call(command.main, *arguments, *overrides)
        assert (result.code == 0) == ok, result.err
        assert "Traceback" not in result.err
        return result

    return finetune


@pytest.fixture
def start_of(call, monkeypatch, model, data):
    return lambda *more: planned(call, monkeypatch, f"init_from={model('llama')}", f"data.path={data}", *SIZES, *more)


@cache
def their_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def theirs(folder, record):
    """A record's ids and mask by transformers, up to the end of its last answer."""
    tokenizer = their_tokenizer(Path(folder).absolute())
    found = tokenizer.apply_chat_template(messages_of(record), return_dict=True, return_assistant_tokens_mask=True)
    return found["input_ids"][:-1], found["assistant_masks"][:-1]


def balancing_losses(outputs):
    """As docs/model.md states them: summed over layers, and a mean over micro-batches by their real tokens."""
    total, tokens = 0, 0
    for examples in outputs:
        for logits in map(torch.cat, zip(*(example.router_logits for example in examples), strict=True)):
            shares = logits.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(logits))
            aux, z = 4 * (shares * logits.softmax(1).mean(0)).sum(), logits.logsumexp(1).square().mean()
            total += len(logits) * (AUX * aux + Z * z)
        tokens += len(logits)
    return total / tokens


@pytest.mark.parametrize(
    ("case", "layouts"),
    [
        (
            "llama",
            [
                [],
                ["train.micro_batch_size=1", "parallel.data=2", "parallel.pipeline=2"],
                ["parallel.tensor=2", "parallel.context=2"],
            ],
        ),
        ("gpt2", [[], [*SEQUENCE, "parallel.context=2"]]),  # whose learned positions start again in each example
        (
            "mixtral",
            [
                [],
                ["parallel.expert=2", *SEQUENCE],
                ["parallel.context=2"],
                ["parallel.pipeline=2", "parallel.tensor=2"],
            ],
        ),
    ],
    ids=["llama", "gpt2", "mixtral"],
)
def test_a_step_gives_the_loss_and_gradients_of_transformers_on_each_kind_of_layout(start_of, model, case, layouts):
    balancing = [f"model.moe_aux_loss_coeff={AUX}", f"model.moe_z_loss_coeff={Z}", "train.micro_batch_size=2"]
    settings = [f"init_from={model(case)}", *balancing * (case == "mixtral")]
    micro_batches = micro_batches_of(start_of(*settings))
    assert sum(map(len, micro_batches)) > 6  # so samples hold several examples
    examples = [[theirs(model(case), RECORDS[number]) for number in numbers] for numbers in micro_batches]
    reference = reload(model(case)).requires_grad_()
    loss = reference_step(reference, "reference", examples, balancing_losses if case == "mixtral" else None)
    for layout in layouts:
        assert_step_matches(start_of(*settings, *layout), "reference", loss)


def rows_of(start, source):
    rows = RECIPES.of(start.config).validation_samples(source, start.config.train.seq_length)
    return [rows.sample(number, 0) for number in range(rows.count)]


def examples_in(samples):
    return [
        tuple(sample.tokens[sample.documents == n]) for sample in samples for n in range(sample.documents.max() + 1)
    ]


def test_an_epoch_has_each_example_once_and_a_held_out_one_stays_held_out(start_of, model):
    wanted = sorted(tuple(theirs(model("llama"), record)[0]) for record in RECORDS)
    start = start_of("data.val_fraction=0.2")
    samples, (source,) = RECIPES.of(start.config).training_samples(start.blend), start.dataset.training
    trained = examples_in(samples.sample(number, 0) for number in range(source.tokens // 96))
    held = examples_in(rows_of(start, start.dataset.validation[0]))
    assert 5 < len(held) < 20
    assert sorted(trained + held) == wanted

    write_records("more.jsonl", [*make_records(30, seed=1), *RECORDS[::-1], *RECORDS])
    other = start_of("data.val_fraction=0.2", "data.path=more.jsonl", "train.seq_length=80")
    assert set(examples_in(rows_of(other, other.dataset.validation[0]))) & set(wanted) == set(held)
    capped = start_of("data.val_fraction=0.2", "data.val_tokens=100")
    assert 100 <= sum(map(len, examples_in(rows_of(capped, capped.dataset.validation[0])))) < 100 + 96


def test_a_run_resumes_on_another_layout_shows_its_tokens_and_exports_its_template(finetune, call, model):
    write_records("val.jsonl", validation := make_records(5, seed=2))
    finetune("whole", "data.val_path=val.jsonl")
    finetune("run", "data.val_path=val.jsonl", "train.stop_at=2", "parallel.tensor=2")
    finetune("run", "data.val_path=val.jsonl", "parallel.data=2")
    assert column("run") == pytest.approx(column("whole"), abs=1e-5)
    assert column("run", "val_loss")[-1] == pytest.approx(column("whole", "val_loss")[-1], abs=1e-5)
    before = json.loads(Path("run/metrics.jsonl").read_text().partition("\n")[0])["val_loss"]
    examples = [[theirs(model("llama"), record) for record in validation]]
    assert before == pytest.approx(reference_step(reload(model("llama")).requires_grad_(), "g", examples), rel=1e-5)

    samples = [json.loads(line) for line in call(batch.main, "run", "--step=1", "--json").out.splitlines()]
    assert sum(sum(sample["counted"]) for sample in samples) == column("run", "tokens")[0]
    for sample in samples:
        records = [RECORDS[number] for number in sample["documents"]]
        ids, masks = zip(*(theirs(model("llama"), record) for record in records), strict=True)
        assert (sample["tokens"], sample["counted"]) == ([*chain(*ids)], [*chain(*masks)])
        answers = [m["content"] + "<|im_end|>" for r in records for m in messages_of(r) if m["role"] == "assistant"]
        assert re.findall("⟦(.*?)⟧", sample["text"], re.DOTALL) == answers

    assert call(convert.main, "run", "hf", "--to=hf").code == 0
    assert theirs("hf", RECORDS[3]) == theirs(model("llama"), RECORDS[3])
    assert json.loads(Path("hf/generation_config.json").read_text())["eos_token_id"] == [0, 2]
    assert "Give text or a corpus with --data" in call(evaluate.main, "run").err


def test_a_fork_may_not_validate_on_what_the_run_has_trained_on(finetune, data):
    finetune("run", "train.stop_at=1", "data.val_fraction=0.3", "data.val_tokens=300")
    write_records("other.jsonl", make_records(8, seed=5))
    write_records("fewer.jsonl", RECORDS[::2])
    for changes in (
        ["data.val_fraction=0.5"],
        ["data.path=other.jsonl", f"data.val_path={data}"],
        ["data.path=fewer.jsonl", "data.val_fraction=0.3", "data.val_tokens=300"],
    ):
        assert "that this run has had for training" in finetune("run", *changes, "run.allow_changes=true", ok=False).err
    finetune("run", "data.val_fraction=0.3", "data.val_tokens=300", "train.seq_length=80", "run.allow_changes=true")


def test_no_stage_validates_on_examples_that_another_trains_on(call, model):
    Path("sft").mkdir()
    write_records("sft/a.jsonl", make_records(100, seed=1))
    write_records("sft/b.jsonl", make_records(100, seed=2))
    common = f"init_from={model('llama')}", "recipe=finetune", "train.seq_length=96", "data.val_fraction=0.3"

    def run(first, second, *more):
        stages = f"stages=[{{steps:1}},{{steps:2,data:{{path:{second}}}}}]"
        return call(command.main, *common, f"data.path={first}", stages, "run.dir=run", *more)

    for first, second in [("sft", "sft/a.jsonl"), ("sft/a.jsonl", "sft")]:
        assert "for training, in " in run(first, second, "data.val_tokens=600").err
        assert not Path("run").exists()
    # Without a cap in tokens, an example's hash alone decides.
    assert run("sft", "sft/a.jsonl", "train.stop_at=2").code == 0
    assert run("sft", "sft/a.jsonl").code == 0
    assert column("run", "val_loss/sft")[-1] == column("run", "val_loss")[-1] != column("run", "val_loss/a.jsonl")[-1]


def test_files_as_people_save_them_give_the_same_samples(start_of, data):
    lines = data.read_bytes().splitlines()
    Path("WINDOWS.JSONL").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    Path("parts").mkdir()
    Path("parts/a.jsonl.gz").write_bytes(gzip.compress(b"\n".join(lines[:20])))
    Path("parts/b.jsonl").write_text("\n".join(json.dumps(json.loads(x), ensure_ascii=False) for x in lines[20:]))
    Path("parts/README.md").write_text("About it.")
    starts = [start_of(f"data.path={path}") for path in (data, "WINDOWS.JSONL", "parts")]
    assert len({start.dataset.training[0].identity for start in starts}) == 1


def test_every_format_of_records_gives_the_same_samples(start_of, data):
    names = ["messages", "prompt", "completion"]
    Path("array.json").write_text(json.dumps(RECORDS, indent=1))
    parquet.write_table(pa.table({name: [record.get(name) for record in RECORDS] for name in names}), "table.parquet")
    Path("shard.tar").write_bytes(tar((f"{n:03}.json", json.dumps(record)) for n, record in enumerate(RECORDS)))
    with Path("table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Our chats"], ["ID", "Messages"]]
        rows += [[number, json.dumps(messages_of(record))] for number, record in enumerate(RECORDS)]
        csv.writer(file, delimiter=";").writerows([*rows, ["", ""]])
    starts = [start_of(f"data.path={path}") for path in (data, "array.json", "table.parquet", "shard.tar", "table.csv")]
    assert len({start.dataset.training[0].identity for start in starts}) == 1


def test_only_the_run_that_began_with_an_earlier_rendering_gets_it_from_the_cache(finetune, start_of, monkeypatch):
    with monkeypatch.context() as earlier:
        entry, examples = Cache.entry, Chat.examples
        earlier.setattr(Cache, "entry", lambda *facts: entry(*(facts[:-1] if facts[-1] == 2 else facts)))
        earlier.setattr(Chat, "examples", lambda chat, conversation: examples(chat, conversation)[:1] * 2)
        earlier.setattr(recipe.Finetune, "extras", lambda self, inherited, *_: inherited)
        finetune("run", "train.stop_at=1", "data.cache_dir=cache")
    resumed, new = (start_of("data.cache_dir=cache", f"run.dir={name}") for name in ("run", "new"))
    assert resumed.changes == []
    assert resumed.dataset.training[0].identity == resumed.checkpoint.known[0].identity
    assert resumed.dataset.training[0].tokens > 1.5 * new.dataset.training[0].tokens


def test_so_does_a_stage_of_it_that_has_not_begun(call, model, monkeypatch):
    for seed, name in enumerate("ab", 1):
        write_records(f"{name}.jsonl", make_records(40, seed=seed))
    arguments = [f"init_from={model('llama')}", "train.seq_length=96", "data.cache_dir=cache", "run.dir=run"]
    arguments += ["data.path=a.jsonl", "stages=[{steps:2},{steps:2,data:{path:b.jsonl}}]"]
    with monkeypatch.context() as earlier:
        entry = Cache.entry
        earlier.setattr(Cache, "entry", lambda *facts: entry(*(facts[:-1] if facts[-1] == 2 else facts)))
        assert call(command.main, "recipe=finetune", *arguments, "train.stop_at=1").code == 0
    entries = {path.parent.resolve() for path in Path("cache").glob(f"*/{INDEX}")}
    for folder in entries:  # the first version had no such array
        with np.load(folder / INDEX) as index:
            arrays = {name: index[name] for name in index if name != "trained_keys"}
        np.savez(folder / INDEX, **arrays)
    ((_, later),) = planned(call, monkeypatch, *arguments).later
    assert Path(later.training[0].location) in entries


BAD = [
    (conversation("only a question"), "it has no answer"),
    (conversation("q", " "), "no answer in message 2"),
    ({"messages": [{"role": "narrator", "content": "q"}]}, "the role 'narrator', and not system or user or assistant"),
    (conversation("q", "a " * 99), r"it has \d+ tokens, and train.seq_length is 96"),
    ({"text": "t"}, r"either messages, or prompt and completion, .* and has \['text'\]"),
    (conversation("q", ["a"]), "message 2 must be text"),
    ({"prompt": "q", "completion": 1}, "must both be text"),
    ({"prompt": "q", "completion": "\ud83d"}, "has half a character"),
    ({"messages": "hello"}, "must be a list"),
]


def test_each_bad_example_is_named_by_file_and_line_before_a_run_has_a_folder(finetune):
    path = Path(write_records("bad.jsonl", [RECORDS[0], *(record for record, _ in BAD)]))
    path.write_text("\n" + path.read_text() + '{"prompt": \n')
    error = finetune("run", "data.path=bad.jsonl", ok=False).err
    for line, message in enumerate([*(message for _, message in BAD), "not a JSON object"], 3):
        assert re.search(rf"bad\.jsonl, line {line}: .*{message}", error), error
    assert not Path("run").exists()


def test_long_examples_fit_the_length_that_is_named_or_are_dropped_aloud(finetune, start_of):
    write_records("long.jsonl", [*RECORDS, conversation("q", "a " * 99)])
    length = re.search(r"would fit (train.seq_length=\d+)", finetune("run", "data.path=long.jsonl", ok=False).err)[1]
    assert start_of("data.path=long.jsonl", length).dataset.training
    assert "Dropped 1 example(s)" in finetune("a", "data.path=long.jsonl", "+recipe_options.drop_long=true").out
    finetune("b")
    assert_identical(stored_tensors("a", 4), stored_tensors("b", 4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init_from=null"], "starts from a trained model"),
        (["data.path=null"], "needs conversations"),
        (["model.reset_attention_mask=true"], "has no effect with recipe=finetune"),
        (["+recipe_options.drop=true"], "its options are chat_template, drop_long"),
        (["recipe_options.drop_long=true"], "with a plus sign"),
        (["+recipe_options.chat_template=nowhere.jinja"], "nowhere.jinja"),
        (["data.path=empty.jsonl"], "has no examples"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_wrong_setting_is_refused(finetune, arguments, message):
    Path("empty.jsonl").write_text("\n")
    assert message in finetune("run", *arguments, ok=False).err


def test_a_model_of_our_own_learns_a_template_that_it_is_given(train, call, data, plain_tokenizer):
    train("base", "train.steps=2", f"data.tokenizer={plain_tokenizer}")
    Path("chat.jinja").write_bytes(b"\xef\xbb\xbf" + TURNS.replace("BODY", "{{ m.content }}\r\n").encode())
    arguments = ["recipe=finetune", "init_from=base", f"data.path={data}", "run.dir=run", *SIZES]
    error = call(command.main, *arguments).err
    assert error.count("has no chat template") == error.count("chat_template=FILE") == 1
    assert call(command.main, *arguments, "+recipe_options.chat_template=chat.jinja").code == 0
    assert call(convert.main, "run", "hf", "--to=hf", "--no-verify").code == 0
    assert Path("hf/chat_template.jinja").read_text() == TURNS.replace("BODY", "{{ m.content }}\n")


def test_verify_and_plan_take_packed_samples(call):
    small = ["recipe=finetune", "moe=switch", "model.num_layers=2", "train.seq_length=16", "model.moe_z_loss_coeff=0.1"]
    result = call(verify.main, *small, "parallel.tensor=2")
    assert (result.code, result.err) == (0, "")
    assert "SDPA with a dense mask" in result.out
    assert call(plan.main, *small, "--gpus=1").code == 0
