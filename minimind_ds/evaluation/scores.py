"""Benchmark scores, by lm-evaluation-harness. We only hand it the model in the way that it was trained."""

from __future__ import annotations

import logging
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tokenizers.processors import TemplateProcessing

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.choices import Item, read_items
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.errors import InputError, RunError, first_line, missing_extra, suggestion
from minimind_ds.export.formats import export
from minimind_ds.generation.loaded_model import may_chat
from minimind_ds.model.folder import SavedModel
from minimind_ds.runtime import device as devices

try:
    import datasets
    import lm_eval.evaluator
    import transformers
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
except ImportError:
    raise missing_extra("lm_eval[hf]", "--tasks") from None

BATCH_SIZE = 16
Score = dict[str, Any]


def score(
    model: SavedModel, tokenizer: Tokenizer, tasks: Sequence[str], settings: ReadSettings, say: Callable[[str], None]
) -> list[Score]:
    """A row for each metric of each task. `tasks` are the harness's names, or local files."""
    files = {name: read_items(name, settings) for name in tasks if Path(name).expanduser().is_file()}
    named = [name for name in tasks if name not in files]
    _quieten_the_harness()
    manager = TaskManager(include_defaults=bool(named))  # listing its thousands of tasks takes a while
    for name in named:
        _fetch(name, manager)
    chats = may_chat(model, tokenizer)
    scores: list[Score] = []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        export(model, tokenizer, "hf", "f32", Path(folder))
        network = transformers.AutoModelForCausalLM.from_pretrained(folder).to(devices.pick())  # type: ignore[arg-type]
        for name in tasks:
            as_chat = chats and (name in named or bool(files[name][0].question))
            adds_bos = not as_chat and model.trained_on is not None
            say(f"{name}: {'in the chat template' if as_chat else 'as plain text'}{', after BOS' if adds_bos else ''}")
            theirs = _transformers_tokenizer(folder, tokenizer, adds_bos)
            wrapped = HFLM(network, tokenizer=theirs, batch_size=BATCH_SIZE, prefix_token_id=tokenizer.bos_id)
            task = name if name in named else _local_task(name, files[name])
            results = lm_eval.simple_evaluate(wrapped, tasks=[task], task_manager=manager, apply_chat_template=as_chat)
            if warning := model.length_warning(_longest_request(results, theirs)):
                say(f"warning: in {name}, {warning}")
            scores += _rows(results)
    return scores


def _quieten_the_harness() -> None:
    """It warns about being handed a loaded model, and asks git about the working folder. Neither concerns a user."""
    logging.getLogger(HFLM.__module__).addFilter(lambda record: "`pretrained`" not in record.getMessage())
    lm_eval.evaluator.get_git_commit_hash = lambda: None


def _fetch(name: str, manager: Any) -> None:
    """Put a task's data in the harness's cache. If that fails, it does so before hours are spent on other tasks."""
    if name not in manager.all_tasks:
        raise InputError(f"--tasks {name} is no file, and no task of the harness{suggestion(name, manager.all_tasks)}")
    try:
        manager.load([name])
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        advice = "Set HF_ENDPOINT to a mirror, or give" if isinstance(error, OSError) else "Give"
        raise RunError(
            f"the harness cannot load the data of {name} ({first_line(error)}). "
            f"{advice} --tasks a file of the questions."
        ) from None


def _transformers_tokenizer(folder: str, tokenizer: Tokenizer, adds_bos: bool) -> Any:
    """Each text that we train on begins with BOS, but our tokenizers add none by themselves."""
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if adds_bos:
        special = {"id": "BOS", "ids": [tokenizer.bos_id], "tokens": [tokenizer.bos]}
        theirs.backend_tokenizer.post_processor = TemplateProcessing("BOS $A", special_tokens=[special])
    return theirs


def _local_task(name: str, items: list[Item]) -> Any:
    data = datasets.DatasetDict(test=datasets.Dataset.from_list([item._asdict() for item in items]))
    metrics = ["acc", "acc_norm"] if items[0].question else ["acc"]
    config = {
        "task": name,
        "custom_dataset": lambda **options: data,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": lambda item: item["question"],
        "doc_to_choice": lambda item: item["choices"],
        "doc_to_target": lambda item: item["right"],
        "target_delimiter": " " if items[0].question else "",
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in metrics],
    }
    return ConfigurableTask(config=config)


def _longest_request(results: Any, tokenizer: Any) -> int:
    """Returns a length in tokens. A request is a context, and then either a choice or the options for generating."""
    requests = (request for task in results["samples"].values() for sample in task for request in sample["arguments"])
    texts = ["".join(part for part in request if isinstance(part, str)) for request in requests]
    return max(map(len, tokenizer(texts, verbose=False).input_ids))


def _rows(results: Any) -> Iterator[Score]:
    groups = {member: group for group, members in results.get("group_subtasks", {}).items() for member in members}
    for task, metrics in results["results"].items():
        choices = list(_choice_counts(results, task))
        for key, value in metrics.items():
            metric, comma, kind = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            error = metrics.get(f"{metric}_stderr,{kind}")
            is_choice = metric in ("acc", "acc_norm") and min(choices, default=0) > 1
            yield {
                "task": task,
                "group": groups.get(task),
                "metric": metric if kind == "none" else key,
                "score": float(value),
                "standard_error": error if isinstance(error, float) else None,
                "chance": statistics.mean(1 / count for count in choices) if is_choice else None,
                "items": len(choices),
            }


def _choice_counts(results: Any, task: str) -> Iterator[int]:
    """Returns a count for each item of a task, or of a group's tasks.

    The harness asks the model once for each choice.
    """
    yield from {sample["doc_id"]: len(sample["arguments"]) for sample in results["samples"].get(task, [])}.values()
    for member in results.get("group_subtasks", {}).get(task, []):
        yield from _choice_counts(results, member)
