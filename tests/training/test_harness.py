"""Tasks through lm-evaluation-harness, against its own evaluation of the model in transformers.

The harness's definitions name datasets such as Rowan/hellaswag. A folder of that name stands in for each.
"""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from shardwright.data.tasks import find, harness
from shardwright.errors import UserError
from shardwright.store.url_path import path_of
from shardwright.tools import convert, evaluate, overlap
from tests.support import make_documents, rows
from tests.training.tasks import read_lines, write_tasks

WORDS = ["shard", "wright", "layer", "größe", "token", "the", "of", "and"]
SUBJECTS = {"anatomy": 9, "college_physics": 5}
GROUP = """
group: sciences
task: [mmlu_anatomy, mmlu_college_physics]
aggregate_metric_list: [{metric: acc, weight_by_size: %s}]
"""


def write_lines(path, items):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(item) + "\n" for item in items))


def write_dataset(folder, splits_by_config):
    """Write a dataset as Hugging Face has it: with a README that lists each config's files."""
    configs = []
    for config, splits in splits_by_config.items():
        files = [{"split": split, "path": f"{config}/{split}.jsonl"} for split in splits]
        configs.append({"config_name": config, "data_files": files})
        for split, items in splits.items():
            write_lines(f"{folder}/{config}/{split}.jsonl", items)
    Path(folder, "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


def write_datasets():
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    def several(make, count=9):
        return [make() for _ in range(count)]

    def hellaswag():
        endings = several(lambda: words(5) + " [step] " * draw.randrange(2), 4)
        parts = {"ctx_a": f"{words(9)} [title] {words(3)}.", "ctx_b": draw.choice(["she", ""])}
        return {"activity_label": words(2), **parts, "endings": endings, "label": str(draw.randrange(4))}

    def arc():
        labels = draw.choice([list("ABCD"), list("123")])
        choices = {"text": [words(4) for _ in labels], "label": labels}
        return {"question": words(12) + "?", "choices": choices, "answerKey": draw.choice(labels)}

    def mmlu(subject, count):
        def item():
            return {"question": words(7), "subject": subject, "choices": several(lambda: words(2), 4)}

        return [item() | {"answer": draw.randrange(4)} for _ in range(count)]

    def winogrande():
        return {
            "sentence": f"{words(5)} _ {words(4)}",
            "option1": "layer",
            "option2": "of",
            "answer": draw.choice("12"),
        }

    write_dataset("Rowan/hellaswag", {"default": {"train": several(hellaswag), "validation": several(hellaswag)}})
    write_dataset("allenai/ai2_arc", {"ARC-Easy": {split: several(arc) for split in ("train", "validation", "test")}})
    write_dataset("cais/mmlu", {name: {"dev": mmlu(name, 3), "test": mmlu(name, n)} for name, n in SUBJECTS.items()})
    splits = {split: several(winogrande) for split in ("train", "validation")}
    write_dataset("allenai/winogrande", {"winogrande_xl": splits})
    cycles = [
        {"text": "the token of " * n + f"the token {word}"} for n, word in enumerate(WORDS)
    ]  # The model knows one of these.
    write_dataset("EleutherAI/lambada_openai", {"default": {"test": cycles}})


@pytest.fixture(autouse=True)
def _without_a_hub(monkeypatch, tmp_path):
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    write_datasets()
    Path("own").mkdir()


@pytest.fixture
def release(train, call):
    """A model that has learned a little, with a context that some of the few-shot prompts exceed."""

    def release(*overrides):
        write_lines("cycle.jsonl", [{"text": "the token of " * n} for n in range(9, 60)])
        train("run", "data.path=cycle.jsonl", "train.steps=20", "train.seq_length=128", *overrides)
        assert call(convert.main, "run", "release", "--to", "hf", "--no-verify").code == 0

    return release


def their_evaluation(tasks, shots=None):
    import lm_eval

    return lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": "release", "dtype": "float32"},
        tasks=tasks,
        num_fewshot=shots,
        device="cpu",
        bootstrap_iters=1000,
        task_manager=harness._manager_beside("own/sciences.yaml"),
    )


def assert_same_items(file, samples):
    ours = read_lines(file)
    for item, wanted in zip(ours, samples, strict=True):
        scores = [response[0] for response in wanted["filtered_resps"]]
        assert item["log_probabilities"] == pytest.approx(scores, rel=1e-4)
        assert all(item[metric] == wanted[metric] for metric in ("acc", "acc_norm") if metric in wanted)
    return [item["acc"] for item in ours]


def assert_same_metrics(ours, theirs):
    wanted = {key.removesuffix(",none"): value for key, value in theirs.items() if key.endswith(",none")}
    wanted.pop("perplexity_stderr", None)  # The harness bootstraps that.
    assert {"acc", "acc_stderr"} <= wanted.keys()
    assert {key: ours[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)


def metrics_of(row, name):
    return {key.partition("/")[0]: value for key, value in row.items() if key.endswith(f"/{name}")}


@pytest.mark.slow
def test_named_tasks_score_as_in_the_harness_and_are_fetched_once(release, train, call, monkeypatch):
    Path("own/sciences.yaml").write_text(GROUP % "true")
    tasks = "eval.tasks=[hellaswag:2,arc_easy:2,own/sciences.yaml:2,winogrande:2,lambada_openai]"
    release(tasks, "parallel.tensor=2", "train.stop_at=19")

    # A job resumes without the cache, the datasets and the harness.
    with monkeypatch.context() as patch:
        shutil.rmtree("cache/shardwright/tasks")
        patch.setattr(find, "load_task", None)
        shutil.rmtree("release")
        release(tasks, "parallel.pipeline=2")

    row, accuracies = rows("run")[-1], []
    few_shot = their_evaluation(["hellaswag", "arc_easy", "winogrande", "sciences"], 2)
    for name in ("hellaswag", "arc_easy", "winogrande"):
        accuracies += assert_same_items(f"run/task_results/{name}_2shot.jsonl", few_shot["samples"][name])
        assert_same_metrics(metrics_of(row, f"{name}_2shot"), few_shot["results"][name])
    samples = [sample for subject in SUBJECTS for sample in few_shot["samples"][f"mmlu_{subject}"]]
    assert_same_items("run/task_results/sciences_2shot.jsonl", samples)
    assert_same_metrics(metrics_of(row, "sciences_2shot"), few_shot["results"]["sciences"])
    assert {*accuracies} == {0, 1}

    Path("own/sciences.yaml").write_text(GROUP % "false")
    zero_shot = their_evaluation(["lambada_openai", "sciences"])
    assert {*assert_same_items("run/task_results/lambada_openai.jsonl", zero_shot["samples"]["lambada_openai"])} == {
        0,
        1,
    }
    result = call(evaluate.main, "release", "--tasks", "lambada_openai,own/sciences.yaml", "--json")
    assert result.code == 0, result.err
    ours = json.loads(result.out.splitlines()[-1])  # The harness has printed before.
    for name in ours:
        assert_same_metrics(ours[name], zero_shot["results"][name])


@pytest.mark.slow
def test_files_in_the_published_shapes_and_in_ours_score_as_in_the_harness(release, call):
    release()
    files = {
        "hellaswag": "Rowan/hellaswag/default/validation.jsonl",
        "arc_easy": "allenai/ai2_arc/ARC-Easy/test.jsonl",
        "mmlu_college_physics": "cais/mmlu/college_physics/test.jsonl",
        "lambada_openai": "EleutherAI/lambada_openai/default/test.jsonl",
    }
    for name, file in files.items():
        shutil.copy(file, f"{name}.jsonl")
    result = call(evaluate.main, "run", "--tasks", *(f"{name}.jsonl" for name in files), "--results", "ours", "--json")
    theirs = their_evaluation(list(files))
    for name in files:
        assert_same_items(f"ours/{name}.jsonl", theirs["samples"][name])
        assert_same_metrics(json.loads(result.out)[name], theirs["results"][name])

    write_tasks()
    common = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test", "doc_to_text": "context"}
    quiz = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer", "num_fewshot": 2}
    cloze = {"output_type": "loglikelihood", "doc_to_target": " {{answer}}"}
    definitions = [
        {"task": name, "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}, **common, **own}
        for name, own in {"quiz": quiz, "cloze": cloze}.items()
    ]
    theirs = their_evaluation(definitions)
    assert call(evaluate.main, "run", "--tasks", "quiz.jsonl:2", "cloze.jsonl", "--results", "ours").code == 0
    assert_same_items("ours/quiz_2shot.jsonl", theirs["samples"]["quiz"])
    assert_same_items("ours/cloze.jsonl", theirs["samples"]["cloze"])


@pytest.mark.slow
def test_a_task_that_cannot_be_scored_is_refused_before_the_run_begins(train, call, monkeypatch):
    for task, message in {
        "helaswag": "The nearest are hellaswag",
        "gsm8k": "gsm8k needs generation",
        "mmlu_generative": "needs generation",
        "wikitext": "is the loss on a text",
        "truthfulqa_mc2": "not scored by plain accuracy",
        "piqa": "cannot load the task piqa",
        "arc_easy:50": "cannot load the task arc_easy",
        "[arc_easy,arc_easy]": "two of the tasks are named arc_easy",
    }.items():
        assert message in train("run", f"eval.tasks={task}", "data.cache_dir=new", ok=False).err
        assert not Path("run").exists() and not any(Path("new").rglob("tokenizer.json"))

    # A corpus has a question without the words that the definition puts around it.
    items = read_lines("allenai/ai2_arc/ARC-Easy/test.jsonl")
    number, item = max(enumerate(items, 1), key=lambda pair: len(pair[1]["question"].split()))
    write_lines("corpus.jsonl", [{"text": "Nothing here."}, {"text": f"Quiz time! {item['question']} Who knows."}])
    (found,) = json.loads(call(overlap.main, "corpus.jsonl", "--tasks", "arc_easy", "--json").out)["references"]
    assert [item["item"] for item in found["found"]] == [f"item {number} of arc_easy"]

    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "needs the `tasks` extra" in train("run", "eval.tasks=hellaswag", ok=False).err


def test_a_manifest_comes_with_its_tasks(train, monkeypatch):
    import fsspec

    definition = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "mine.jsonl"}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "text",
        "doc_to_target": " of",
    }
    Path("mine.yaml").write_text(json.dumps(definition))
    write_lines("mine.jsonl", [{"text": document} for document in make_documents(3)])
    launcher = ["launcher=kubernetes", "launcher.container=image", "launcher.gpus_per_node=0"]
    train("run", "run.dir=memory://bucket/tasks-run", *launcher, "eval.tasks=mine.yaml")
    Path("mine.jsonl").unlink()
    monkeypatch.setattr(find, "load_task", None)
    found = find.find_tasks(["mine.yaml"], Path("pod"), print, path_of("memory://bucket/tasks-run"))
    assert (len(found.question_sets[0].questions), found.fetched) == (3, [])
    fsspec.filesystem("memory").rm("bucket/tasks-run", recursive=True)


def test_a_corpus_has_an_item_without_the_labels_and_letters_of_its_prompt(call):
    endings = ["raises the sail.", "bakes the mast."]
    write_lines(
        "swag.jsonl",
        [
            {"activity_label": "Sailing", "ctx": "A woman steps into a dinghy. she", "endings": endings, "label": 0},
            {"activity_label": "Sailing", "ctx": "A man stands on a pier. he", "endings": endings, "label": 0},
        ],
    )
    stems = [
        "Which of the following is true?",
        "Which of the following is true:",
        "Bile is made",
        "Name the largest bone",
    ]
    answers = ["Ribs are bones", "Hair is dead", "in the liver", "femur"]
    items = [
        {"question": stem, "subject": "anatomy", "choices": ["a b", answer, "c d", "e f"], "answer": 1}
        for stem, answer in zip(stems, answers, strict=True)
    ]
    write_lines("mmlu.jsonl", items)
    texts = [
        "a woman steps into a dinghy, she smiles",
        "Which of the following is true? Hair is dead.",
        "Bile is made in the liver",
    ]
    write_lines("corpus.jsonl", [{"text": text} for text in texts])
    result = json.loads(call(overlap.main, "corpus.jsonl", "--tasks", "swag.jsonl", "mmlu.jsonl", "--json").out)
    found = [item["item"] for task in result["references"] for item in task["found"]]
    assert found == ["item 1 of swag", "item 2 of mmlu", "item 3 of mmlu"]


def test_a_file_gets_the_prompts_of_the_published_task():
    def contexts(entry):
        (task,) = find.find_tasks([entry], Path("cache"), print).question_sets
        return [question.choices[0].context for question in task.questions]

    subjects = ["anatomy", "law", "law", "anatomy"]
    items = [
        {"question": f"{name} {n}?", "subject": name, "choices": WORDS[:4], "answer": 0.0}
        for n, name in enumerate(subjects)
    ]
    write_lines("mmlu.jsonl", items)
    asked = [re.findall(r"(\d)\?", context) for context in contexts("mmlu.jsonl:1")]
    assert asked == [["3", "0"], ["2", "1"], ["1", "2"], ["0", "3"]]
    with pytest.raises(UserError, match="about anatomy, too few"):
        contexts("mmlu.jsonl:2")
    with pytest.raises(UserError, match="from 0 to 999"):
        contexts("mmlu.jsonl:-1")

    write_lines("swag.jsonl", [{"activity_label": "Tea", "ctx": "It boils. the man", "endings": WORDS, "label": 0}])
    assert contexts("swag.jsonl") == ["Tea: It boils. The man"]

    metrics = [{"metric": "acc", "aggregation": "median"}]
    Path("own/mine.yaml").write_text(
        json.dumps({"task": "mine", "output_type": "loglikelihood", "metric_list": metrics})
    )
    with pytest.raises(UserError, match="not scored by plain accuracy"):
        contexts("own/mine.yaml")
