"""Asking lm-evaluation-harness for a task's questions. It fetches the data, and writes the prompts and examples."""

import difflib
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data.tasks.questions import Choice, Question, QuestionSet, Subtask
from shardwright.errors import UserError, missing_extra

_OUR_METRICS = {"acc": "mean", "acc_norm": "mean", "perplexity": "perplexity"}  # These are their aggregations.
# The harness has these built in. For any other, it would download a script from Hugging Face and run it.
_BUILT_IN_METRICS = {*_OUR_METRICS, "acc_bytes", "acc_mutual_info", "brier_score", "exact_match", "f1", "mcc"}
_ON_AN_EXPORT = "Score it on an export, with the harness itself (docs/evaluation.md#other-tasks)."
# These are the seeds of the harness's command line.
_PYTHON_SEED = 0
_OTHER_SEED = 1234


def load_task(source: str, shots: int | None) -> list[QuestionSet]:
    """Return the task, group or tag of this name, or the one that a YAML file defines."""
    with _explaining_errors(source):
        from lm_eval.tasks._yaml_loader import load_yaml

        name = source
        definition: str | Mapping[str, Any] = source
        if source.startswith("/"):
            definition = values = load_yaml(source, resolve_func=False)
            manager = _manager_beside(source) if "group" in values else _manager(with_built_in=False)
            name = values.get("group", source)  # The harness loads a group only by its name.
        else:
            manager = _manager(with_built_in=True)
            _refuse_unknown(source, manager.all_tasks)
        for task in _definitions_of(definition, manager.task_index):
            _refuse_unsupported(task)  # This comes before any download.
        return _question_sets(manager, name, shots)


def load_rows(name: str, like: str, rows: list[dict[str, Any]], changes: Mapping[str, Any], shots: int) -> Subtask:
    """Apply a built-in definition, given by its path, to `rows`. Few-shot examples come from the other rows."""
    with _explaining_errors(name):
        import datasets
        from lm_eval import tasks
        from lm_eval.tasks._yaml_loader import load_yaml

        definition = load_yaml(Path(tasks.__file__).parent / like) | {
            "task": name,
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
            "training_split": None,
            "validation_split": None,
            "test_split": "test",
            "fewshot_split": "test",
            **changes,
        }
        (task,) = _question_sets(_manager(with_built_in=False), definition, shots)
        return task.subtasks[0]


@contextmanager
def _explaining_errors(source: str) -> Iterator[None]:
    """Run the harness without its progress bars and warnings, and turn its errors into one message."""
    try:
        import datasets
        import lm_eval
    except ImportError:
        raise missing_extra(f"the task {source}", "tasks", "'.[tasks]'") from None
    import logging

    datasets.disable_progress_bars()
    logging.getLogger(lm_eval.__name__).setLevel(logging.ERROR)
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A definition, a download or a dataset can fail in any way.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"lm-evaluation-harness cannot load the task {source}: {type(error).__name__}: {cause}."
        ) from None


@cache
def _manager(with_built_in: bool) -> Any:
    """Return the harness's loader of tasks. Indexing its built-in definitions takes seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=with_built_in)


def _manager_beside(group_file: str) -> Any:
    """Return a loader for a group, whose members are built in or are defined in the group's folder."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(Path(group_file).parent), include_defaults=False)
    for name, entry in _manager(with_built_in=True).task_index.items():
        manager.task_index.setdefault(name, entry)
    return manager


def _refuse_unknown(name: str, known: Sequence[str]) -> None:
    if name in known:
        return
    longer = sorted((other for other in known if other.startswith(name.lower())), key=len)[:3]
    nearest = list(dict.fromkeys([*longer, *difflib.get_close_matches(name.lower(), known, 5, 0.5)]))[:5]
    hint = f"The nearest are {', '.join(nearest)}." if nearest else "`lm-eval ls tasks` lists them."
    raise UserError(f"{name} is no file here, and lm-evaluation-harness has no task of that name. {hint}")


def _definitions_of(member: str | Mapping[str, Any], index: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield the definition of each task that a name, a definition or a group's member stands for."""
    if isinstance(member, str):
        entry = index[member]
        members = sorted(entry.tags) if entry.cfg is None else [entry.cfg]  # A tag has no definition of its own.
    elif "group" in member:
        members = member.get("task") or [member["group"]]
    else:
        entry = index.get(member["task"])
        if not entry or (entry.cfg and "group" not in entry.cfg):
            yield {**(entry.cfg if entry else {}), **member}
            return
        members = [member["task"]]
    for inner in members:
        yield from _definitions_of(inner, index)


def _refuse_unsupported(definition: Mapping[str, Any]) -> None:
    """Refuse a task whose score does not follow from the log-probabilities of its choices in the usual way."""
    name = definition.get("task")
    kind = definition.get("output_type", "generate_until")
    listed = definition.get("metric_list") or [{"metric": "acc"}]
    metrics = {str(entry.get("metric")) for entry in listed}
    if "class" not in definition and kind == "generate_until":
        raise UserError(f"the task {name} needs generation, and shardwright scores only given answers. {_ON_AN_EXPORT}")
    if kind == "loglikelihood_rolling":
        raise UserError(f"the task {name} is the loss on a text. Give that text to data.val_path or `evaluate --data`.")
    has_own_code = any(map(definition.get, ("class", "process_results", "doc_to_image", "doc_to_audio")))
    has_other_metrics = metrics - _BUILT_IN_METRICS or any(entry.get("hf_evaluate") for entry in listed)
    has_other_mean = any(
        entry.get("aggregation") not in (None, _OUR_METRICS[entry["metric"]])
        for entry in listed
        if entry.get("metric") in _OUR_METRICS
    )
    if has_own_code or has_other_metrics or has_other_mean or metrics.isdisjoint(_OUR_METRICS):
        raise UserError(f"the task {name} is not scored by plain accuracy or perplexity. {_ON_AN_EXPORT}")


def _question_sets(manager: Any, spec: str | Mapping[str, Any], shots: int | None) -> list[QuestionSet]:
    """Load a task. A group becomes one task if its score is a mean of its members', and otherwise one for each."""
    random.seed(_PYTHON_SEED)  # Some definitions shuffle their choices.
    np.random.seed(_OTHER_SEED)
    loaded = manager.load([spec])
    subtasks = [_subtask(name, task, shots) for name, task in loaded["tasks"].items()]
    group = next(iter(loaded["groups"].values()), None)  # The outermost comes first.
    averaged = (group.aggregate_metric_list if group else None) or ()
    is_weighted = {entry.metric: bool(entry.weight_by_size) for entry in averaged if entry.metric in _OUR_METRICS}
    if group and is_weighted and all(entry.aggregation == "mean" for entry in averaged):
        return [QuestionSet(group.name, subtasks, is_weighted)]
    return [QuestionSet.single(subtask) for subtask in subtasks]


def _subtask(name: str, task: Any, shots: int | None) -> Subtask:
    defined_shots = task.get_config("num_fewshot")
    if shots and defined_shots == 0:  # The harness would ignore the number.
        raise UserError(f"the task {name} is defined without few-shot examples. Leave :{shots} out.")
    if shots is None:
        shots = defined_shots or 0
    task.set_fewshot_seed(_OTHER_SEED)
    is_cloze = task.OUTPUT_TYPE == "loglikelihood"
    computed = ("acc", "perplexity") if is_cloze else ("acc", "acc_norm")
    metrics = [metric for metric in computed if metric in task.aggregation()]
    return Subtask(name, metrics, [_question(task, document, shots, is_cloze) for document in task.eval_docs])


def _question(task: Any, document: Mapping[str, Any], shots: int, is_cloze: bool) -> Question:
    context = task.fewshot_context(document, num_fewshot=shots, gen_prefix=task.doc_to_prefix(document))
    requests = task.construct_requests(doc=document, ctx=context)
    prompt = task.doc_to_text(document)
    if is_cloze:
        _, continuation = requests.args
        choice = Choice(context, continuation, len(continuation))
        return Question([choice], [0], _passages(document, prompt, continuation, continuation))

    texts = task.doc_to_choice(document)
    # Requests beyond the choices are for `acc_mutual_info`.
    choices = [
        Choice(request.args[0], request.args[1], len(text)) for request, text in zip(requests, texts, strict=False)
    ]
    # In a task such as WinoGrande the choices are the contexts, and the place of the prompt has the right one's number.
    target = prompt if task.multiple_input else task.doc_to_target(document)
    targets = target if isinstance(target, list) else [target]
    answers = [number for number, text in enumerate(texts) if number in targets or text == target]
    right = answers[0] if answers else 0
    continuation = choices[right].continuation
    if task.multiple_input:
        return Question(choices, answers, _passages(document, texts[right], continuation, continuation))
    return Question(choices, answers, _passages(document, prompt, continuation, _spelled_out(document, texts)[right]))


def _spelled_out(document: Mapping[str, Any], choices: list[str]) -> list[str]:
    """Return the texts that the choices stand for if they are only letters, as in MMLU, and else the choices."""
    if all(len(choice.strip("() ")) == 1 for choice in choices):
        for value in document.values():
            if isinstance(value, list) and len(value) == len(choices):
                return [str(text) for text in value]
    return choices


def _passages(document: Mapping[str, Any], prompt: str, continuation: str, answer: str) -> list[str]:
    """Return the prompt with its continuation, and then the bare question with and without its answer.

    The bare question is the longest field within the prompt, and so lacks the words that the definition puts around it.
    """
    whole = prompt.strip().casefold()
    texts = [value.strip().casefold() for value in document.values() if isinstance(value, str)]
    question = max((text for text in texts if text in whole and text != whole), key=len, default="")
    # A field may hold the whole prompt. Then another is the question only if it makes up most of that.
    if not question or (whole in texts and 2 * len(question) < len(whole)):
        question = whole
    return [prompt + continuation, f"{question} {answer}", question]
