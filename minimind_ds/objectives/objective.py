"""The interface between what is trained for and all else. docs/library.md shows how to write an objective."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from minimind_ds.config.kinds import Kind
from minimind_ds.config.precision import Precision
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.balance import GENTLE_WEIGHTS, balance_sums
from minimind_ds.objectives.frozen import FrozenModel
from minimind_ds.objectives.log_probabilities import target_log_probabilities
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE, Columns, early_and_late, series
from minimind_ds.runtime.cluster import Cluster


@dataclass(frozen=True)
class Watch:
    """Checkpoints hold it. The defaults suit a cross-entropy, in nats a token."""

    figure: str = "loss"  # its key among the objective's metrics
    words: str = "loss"
    higher_is_better: bool = False
    # A validation figure that is worse than the start's by more than this is clearly worse.
    tolerance: float = 0.05
    # A step is far worse than the best if it differs by this share of the best, and by `least_margin`.
    margin_share: float = 0.25
    least_margin: float = 1.0
    # A sampled figure, such as a reward, has no natural scale. This is the key of its standard deviation.
    deviation: str | None = None

    def signed_metric(self, metrics: Mapping[str, float]) -> float:
        """The figure, with the sign by which higher is worse."""
        if self.figure not in metrics:
            return math.inf  # only finite metrics are saved
        return -metrics[self.figure] if self.higher_is_better else metrics[self.figure]

    def spread(self, metrics: Mapping[str, float]) -> float:
        """The standard deviation among single samples; 0 for a figure that is not sampled."""
        return metrics.get(self.deviation or "", 0.0)

    def margin(self, signed_metric: float, spread: float) -> float:
        """How far above `signed_metric` another must be to count as far worse."""
        return max(self.least_margin, self.margin_share * abs(signed_metric), spread / 2)

    def noise(self, spread: float, examples: int) -> float:
        """The difference that two measurements on that many examples may have for no reason."""
        return max(self.tolerance, 2 * spread / math.sqrt(examples))

    def far_from(self, signed_metric: float) -> str:
        """Returns words such as "far above 3.20"."""
        return f"far below {-signed_metric:.2f}" if self.higher_is_better else f"far above {signed_metric:.2f}"


LOSS = "loss"
# Gives the whole model as it is now, for a rank to run by itself. All ranks call it, or none: it may be a collective.
Policy = Callable[[], Transformer]
Metrics = Mapping[str, float]
Trouble = tuple[str, str]  # its name, and its evidence and remedy


class ReplyBudget(NamedTuple):
    """How much an objective samples for each prompt."""

    replies: int
    tokens: int  # in the longest reply, with any tools' results
    tools: Sequence[str] = ()  # as --tools names them
    thinking: bool | None = None


@dataclass(frozen=True)
class RunContext:
    """What an objective may need of its run."""

    tokenizer: Tokenizer
    cluster: Cluster
    frozen: FrozenModel | None = None  # the teacher or the reference, if it has one
    seed: int = 0
    precision: Precision = "fp32"
    total_steps: int = 1
    cache_bytes: int = 0  # the most that the keys and values of sampled replies may take
    shares_prompts: bool = False  # see `replies.py`
    should_stop: Callable[[], str | None] = lambda: None
    warn: Callable[[str], None] = lambda message: None


class Objective(ABC):
    """A loss that is a sum over examples, divided by a count that is known for the whole step.

    That form is why any split into ranks and micro-batches gives the same update. A subclass needs a `name` and
    `sums`. The attributes of an instance are its options; with the name, they may not change when a run resumes.
    """

    name: ClassVar[str]
    data_kinds: ClassVar[tuple[Kind, ...]] = ("text", "chat")
    watch: ClassVar[Watch] = Watch()
    grad_norm_warning: ClassVar[float] = 10.0
    has_perplexity: ClassVar[bool] = False
    loss_by_token: ClassVar[bool] = True  # whether autograd takes the head's gradient, which needs more memory
    repacks_steps: ClassVar[bool] = False  # whether `prepare` makes rows of its own, which vary in number and length
    charts: ClassVar[dict[str, str]] = {}  # the report's titles for its metrics. One that ends in % shows a share
    # Options that name files or models. A resume must give them again, since those may have moved.
    inputs: ClassVar[tuple[str, ...]] = ()

    # The run sets these two on its own copy of the objective.
    frozen: FrozenModel | None = None
    routing_weights = GENTLE_WEIGHTS

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the model with what it was before step 1. That model is then `self.frozen`."""
        return False

    @property
    def teacher_name(self) -> str | None:
        """A model that it learns from, which is then `self.frozen`."""
        return None

    @property
    def reply_budget(self) -> ReplyBudget | None:
        """None unless it trains on replies that it samples."""
        return None

    def options(self) -> dict[str, Any]:
        """Returns them by name."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def identity(self) -> dict[str, Any]:
        """What a resume may not change."""
        return {
            name: value for name, value in self.options().items() if name not in self.inputs and value not in (None, [])
        }

    def code_digest(self) -> str:
        """Of the user's files that it runs. By this a resumed run notices that one was edited."""
        return ""

    def model_notes(self) -> dict[str, Any]:
        """What the trained model's folder records."""
        return {}

    def begin(self, run: RunContext) -> None:
        """This is called on every rank before the first step."""
        self.frozen = run.frozen

    def close(self) -> None:  # noqa: B027
        """This is called when the run ends."""

    def prepare(self, step: Step, policy: Policy) -> Step:
        """The step to train on. An objective with rollouts generates them here, and may raise `Paused`."""
        return step

    def denominator(self, step: Step) -> int:
        """What the step's sums are divided by: its number of pairs, or else of targets."""
        return len(step.pieces) if self.data_kinds == ("pairs",) else step.targets

    @abstractmethod
    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        """LOSS and any metrics, as 0-d tensors that add up over examples. Padding adds nothing.

        Return statistics, and keep none: a micro-batch may be computed twice.
        """

    def sums_with_balance(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        """Returns `sums` and, for a model with experts, the routers' losses. This is what a run calls."""
        with model.recording_routings() as routings:
            sums = self.sums(model, batch)
        return sums | balance_sums(routings, batch, each_segment=0.5 if self.data_kinds == ("pairs",) else None)

    def total_loss(self, sums: dict[str, Tensor]) -> Tensor:
        """What the gradient is taken of. LOSS leaves out the routers' losses, so it compares with a dense model's."""
        for_routers = [weight * sums[name] for name, weight in self.routing_weights.items() if name in sums]
        return sum(for_routers, start=sums[LOSS])

    def trial_loss(self, model: Transformer, batch: MicroBatch) -> Tensor:
        """Returns a sum over random texts, through the kernels that `sums` uses, for the checks before step 1.

        Unlike a loss over pairs or groups, it must be the same in any order of the segments.
        """
        by_frozen = self.frozen.log_probabilities(model, batch).sum() if self.frozen else 0.0
        return -by_frozen - target_log_probabilities(model, batch).sum()

    def validation_metrics(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        """What an evaluation reports, from the sums over all `examples` divided by their denominators."""
        return means

    def latest_sample(self) -> str | None:
        """Something that it has just had the model write. With none, an evaluation has the model go on from a text."""
        return None

    def describe(self) -> str:
        """Returns what follows the stage's name on the first screen."""
        options = ", ".join(f"{name} {value}" for name, value in self.options().items())
        return f", by {self.name}: {options}" if options else f", by {self.name}"

    def headline(self, metrics: Metrics) -> list[str]:
        """The metrics of a step or an evaluation that go on the screen."""
        return [f"loss {metrics[LOSS]:.4f}"]

    def describe_best(self, loss: float) -> str:
        """The lowest validation loss, after "the best validation"."""
        return f"loss, {loss:.4f}"

    def step_warning(self, metrics: Metrics) -> str | None:
        """Why a step taught nothing, after "in step N". A run fails if that is so of all its steps."""
        return None

    @classmethod
    def troubles(cls, metrics: Columns) -> Iterator[Trouble]:
        """What looks wrong in a run's curves."""
        losses = series(metrics, LOSS)
        early, late = early_and_late(losses)
        if len(losses) >= MIN_STEPS_TO_JUDGE and late > early - 0.01 * abs(early):
            yield (
                "Not converging",
                f"The loss went from {early:.3f} to {late:.3f}. If it jumps about, lower --lr; if it is flat, raise "
                "it, and look at the data with prepare --show 3.",
            )
        yield from overfitting(metrics)


def overfitting(metrics: Columns) -> Iterator[Trouble]:
    """A validation loss that rises while the training loss falls."""
    held_out, (early, late) = series(metrics, "valid_loss"), early_and_late(series(metrics, LOSS))
    if len(held_out) >= 2 and held_out[-1] > 1.02 * held_out.min() > 0 and late < early:
        yield (
            "Overfitting",
            f"The validation loss rose from {held_out.min():.3f} to {held_out[-1]:.3f} while the training loss fell. "
            "The run keeps earlier weights if they are clearly better. More data, or fewer epochs, would serve better.",
        )
