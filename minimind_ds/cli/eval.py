"""`minimind-ds eval`."""

from __future__ import annotations

import textwrap
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt, model_validator

from minimind_ds.cli.output import JsonFlag, note, print_json, print_table, transcript, warn
from minimind_ds.config.replies import ReplySettings, Sampling
from minimind_ds.config.settings import CacheSettings, flag_name
from minimind_ds.errors import InputError
from minimind_ds.terminal import printable

if TYPE_CHECKING:
    from minimind_ds.generation.loaded_model import LoadedModel

FOR_ALL_MODES = {"model", "data", "tokenizer", "precision", "model_code"}

SHOWN_RECALLS = 10  # the lowest ones; --json has all


class Flags(ReplySettings, CacheSettings):
    """Judge a model: by the reward of its replies, by its loss on some data, or by benchmark tasks."""

    purpose = "test"

    data: list[str] = Field(default_factory=list)
    """Files, folders or globs: prompts with --reward, and else anything that `train` reads, or a prepared store."""
    against: str | None = None
    """A second model, to tell whether the first one's loss or reward differs from its by more than noise."""
    tasks: list[str] = Field(default_factory=list)
    """In place of --data: tasks of lm-evaluation-harness, or files of multiple-choice questions or minimal pairs."""
    max_seq_len: PositiveInt | None = None
    """For a loss: positions in a row. Default: what the model was trained with."""
    reference: str | None = None
    """For pairs: the model that rewards are relative to. Default: the one that DPO or LoRA started from."""
    as_json: JsonFlag = False

    @property
    def models(self) -> list[str]:
        return [self.model, *filter(None, [self.against])]

    @model_validator(mode="after")
    def _one_mode(self) -> Flags:
        if bool(self.data) == bool(self.tasks):
            raise ValueError("give either --data or --tasks")
        if self.tasks and (self.reference or self.max_seq_len or self.reward or self.precision or self.against):
            raise ValueError(
                "--reference, --max-seq-len, --precision, --against and --reward are for --data, not --tasks"
            )
        if self.reference and self.against:
            raise ValueError("--reference is for pairs, and --against compares losses on texts or conversations")
        for_replies = ReplySettings.model_fields.keys() - CacheSettings.model_fields.keys() - FOR_ALL_MODES
        of_other_mode = ["reference", "max_seq_len"] if self.reward else sorted(for_replies)
        for name in filter(self.is_changed, of_other_mode):
            raise ValueError(f"{flag_name(name)} has no effect {'with' if self.reward else 'without'} --reward")
        return self


def _judge_replies(flags: Flags) -> int:
    from minimind_ds.evaluation.answerer import Answerer, joined_ranks, watched
    from minimind_ds.evaluation.scorecard import Scorecard

    # Several samples are drawn as GRPO draws them, so that its validation reward can be measured again.
    defaults = Sampling(temperature=0.0 if flags.samples == 1 else 1.0, top_k=0, top_p=1.0)
    with joined_ranks() as ranks, ExitStack() as cleanup:
        say = note if ranks.is_leader else lambda message: None
        answerer = ranks.run_on_all(lambda: Answerer(flags, defaults, ranks, say, cleanup))
        files = ranks.run_on_all(answerer.prompt_files)
        cards = []
        for name in flags.models:
            backend, _ = ranks.run_on_all(partial(answerer.open_model, name))
            answers = watched(answerer.answers(backend, files), files.count, 0, say, ranks.is_leader)
            cards.append(Scorecard(answers, bool(flags.tools)))
    if not ranks.is_leader:
        return 0
    metrics = cards[0].metrics() | (cards[0].against(cards[1]) if flags.against else {})
    if flags.as_json:
        print_json(metrics)
    else:
        _print_judgement(flags, metrics)
    if failed := sum(card.failed for card in cards):
        note(f"error: {failed:,} prompts got no reply, and count as a reward of 0")
    return int(bool(failed))


def _print_judgement(flags: Flags, metrics: dict[str, Any]) -> None:
    def with_interval(key: str, style: str) -> str:
        low, high = metrics[f"{key}_interval"]
        return f"{metrics[key]:{style}}  (95% interval {low:{style}} to {high:{style}})"

    for wrong in metrics["wrong_replies"]:
        expected = f", expected {', '.join(wrong['expected'])}" if wrong["expected"] else ""
        print(printable(f"prompt {wrong['prompt_index']}: {wrong['prompt']}"))
        print(textwrap.indent(transcript(wrong["messages"]), "  | ", lambda line: True))
        print(printable(f"  reward {wrong['reward']:.3g}{expected[:200]}\n"))
    rows = [("prompts", f"{metrics['prompts']:,}"), ("reward", with_interval("reward", ".3f"))]
    if len(flags.reward) > 1:
        rows += [(f"  {name}", f"{value:.3f}") for name, value in metrics["rewards"].items()]
    if flags.samples > 1:
        rows.append((f"pass@{flags.samples}", with_interval("pass_at_k", ".1%")))
    if "majority_label" in metrics:
        rows.append(
            ("majority class", f"{metrics['majority_share']:.3f}  by always saying {metrics['majority_label']}")
        )
        recalls = metrics["recalls"]
        rows.append(("balanced", f"{metrics['balanced_accuracy']:.3f}  the mean recall of {len(recalls):,} labels"))
        for label in sorted(recalls, key=recalls.get)[:SHOWN_RECALLS]:
            rows.append(("recall", f"{recalls[label]:.3f}  {label}"))
        for one in metrics["confusions"]:
            rows.append(("confused", f"{one['prompts']:,} of {one['expected']}, taken for {one['reply']}"))
    else:
        rows.append(("tokens a reply", f"{metrics['reply_tokens']:.1f}"))
        rows += [("cut off", f"{metrics['cut_share']:.1%}"), ("looping", f"{metrics['loop_share']:.1%}")]
    if flags.tools:
        rows.append(
            ("tool calls", f"{metrics['tool_calls']:.2f} a reply, of which {metrics['tool_error_share']:.1%} failed")
        )
    if flags.against:
        low, high = metrics["difference_interval"]
        verdict = "better" if low > 0 else "worse" if high < 0 else "within the noise"
        rows.append(("against", f"{metrics['against_reward']:.3f}  {flags.against}"))
        rows.append(("difference", f"{with_interval('difference', '+.3f')}: {verdict}"))
    print_table(rows)


def _print_scores(flags: Flags) -> None:
    from minimind_ds.evaluation.scores import score
    from minimind_ds.generation.loaded_model import open_with_tokenizer

    scores = score(*open_with_tokenizer(flags.model, flags.tokenizer, warn), flags.tasks, flags, note)
    if flags.as_json:
        print_json({"scores": scores})
        return
    rows = [["task", "metric", "score", "standard error", "chance", "items"]]
    scored = {row["task"] for row in scores}
    for row in scores:
        if row["group"] in scored:  # C-Eval has 52 subjects; --json has their rows
            continue
        metrics = ["-" if row[key] is None else f"{row[key]:.3f}" for key in ("score", "standard_error", "chance")]
        rows.append([row["task"], row["metric"], *metrics, f"{row['items']:,}"])
    print_table(rows)


def _loaded(flags: Flags, name: str) -> LoadedModel:
    from minimind_ds.generation.loaded_model import LoadedModel

    # In fp32, so that the metrics are the model's and not the device's.
    return LoadedModel(name, flags.tokenizer, warn, precision=flags.precision or "fp32", model_code=flags.model_code)


def _compare_losses(flags: Flags) -> None:
    from minimind_ds.data.store.cache import Cache
    from minimind_ds.evaluation.paired_loss import compared, document_losses
    from minimind_ds.evaluation.validation import examples_for

    losses = []
    for model in [_loaded(flags, name) for name in flags.models]:
        examples = examples_for(model, flags.data, Cache(flags, note), flags.max_seq_len)
        if examples.kind == "pairs":
            raise InputError("--against compares losses on texts or conversations. For pairs, give --reference.")
        losses.append(document_losses(model, examples))
    metrics = compared(*losses)
    if flags.as_json:
        print_json(metrics)
        return
    low, high = metrics["difference_interval"]
    verdict = "better" if high < 0 else "worse" if low > 0 else "within the noise"
    print_table(
        [
            ("documents", f"{metrics['examples']:,}"),
            ("bits a byte", f"{metrics['bits_per_byte']:.4f}  {flags.model}"),
            ("against", f"{metrics['against_bits_per_byte']:.4f}  {flags.against}"),
            ("difference", f"{metrics['difference']:+.4f}  (95% interval {low:+.4f} to {high:+.4f}): {verdict}"),
            ("note", metrics["note"]),
        ]
    )


GROUPS = {"common": ["data", "against", "reward", "tools", "max_new_tokens", "choices", "tasks", "as_json"]}


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.evaluation.answerer import with_own_templates

    flags = with_own_templates(flags)
    if flags.reward:
        return _judge_replies(flags)
    if flags.tasks:
        _print_scores(flags)
        return 0
    if flags.against:
        _compare_losses(flags)
        return 0
    from minimind_ds.data.store.cache import Cache
    from minimind_ds.evaluation.validation import evaluate_saved

    model = _loaded(flags, flags.model)
    metrics = evaluate_saved(model, flags.data, Cache(flags, note), flags.max_seq_len, flags.reference)
    if flags.as_json:
        print_json(metrics)
    else:
        print_table(
            [(name, f"{value:,}" if isinstance(value, int) else f"{value:,.4f}") for name, value in metrics.items()]
        )
    return 0
