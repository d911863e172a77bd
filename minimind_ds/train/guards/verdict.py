"""Judge a finished run: whether it diverged, which weights it ships, and whether it learnt too little."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minimind_ds.errors import BadWeights
from minimind_ds.evaluation.intervals import difference_interval
from minimind_ds.evaluation.validation import ACCURACY, RightAnswers
from minimind_ds.model.folder import CALIBRATION
from minimind_ds.objectives.objective import LOSS, Watch
from minimind_ds.run_files import MIN_STEPS_TO_JUDGE
from minimind_ds.runs.state import RunState
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.evaluator import Evaluator, Outcome
from minimind_ds.train.guards.baseline import beside_frequencies
from minimind_ds.train.guards.label_score import LabelScore, label_score
from minimind_ds.train.guards.rollback import Rollback

MIN_GAIN_SHARE = 0.01  # of the validation loss at the start
# In nats a token. On small tasks, runs whose loss fell and ended above this were those that answered badly.
STILL_FALLING = 0.1
OVERFIT_RATIO = 1.2  # of the validation loss to the training loss
MIN_EXAMPLES_TO_SEE_OVERFITTING = 10
SHORT_REPLY_TOKENS = 32  # up to this mean length, replies are answers, which are right or wrong
MANY_RIGHT = 0.25  # longer ones are too, if a model writes this share of them exactly
WORSE_ADVICE = "Train again with more data, a lower --lr or fewer steps."


class ModelGotWorse(BadWeights):
    """No model of the run is as good as the one that it began with."""


@dataclass(frozen=True)
class Verdict:
    """On a run that has a model to give."""

    step: int  # whose weights the final model gets
    outcome: Outcome | None  # of those weights
    lines: list[str]  # for the user
    is_worse: bool = False  # than at the start. Only a run without the guard ends so
    warning: str | None = None
    model_notes: dict[str, Any] = field(default_factory=dict)  # for the final model's config.json


@dataclass(frozen=True)
class Judge:
    """Every rank calls it, with the same state."""

    rollback: Rollback
    evaluator: Evaluator
    saver: Saver
    is_strict: bool  # false under --no-divergence-guard

    def verdict(self, final: RunState) -> Verdict:
        """Raises if the run has failed. Else the engine is left with the weights to ship. No verdict deletes any."""
        outcome = self.evaluator.outcome(final)
        if self.is_strict:
            self._require_no_divergence(final, outcome)
        if not final.updates:
            raise BadWeights("no step changed a weight, since no gradient was finite. So no model was written.")
        if final.idle_steps == final.step:
            raise BadWeights(
                "no step of the run taught the model anything, so no model was written. The warning at its first step "
                "says why. Start again with another --out."
            )
        verdict = self._best_weights(final, outcome)
        if rows := self.evaluator.data.labelled_rows:
            return self._with_label_score(verdict, label_score(self.evaluator, rows))
        # A length that the user states may be that of a smoke test, which is not meant to learn.
        config, has_perplexity = final.config, self.evaluator.objective.has_perplexity
        if (
            config.has_automatic_length
            and config.initial_weights is None
            and has_perplexity
            and not config.data_weights
        ):
            losses = beside_frequencies(self.evaluator)
            if losses.model >= losses.frequencies:
                return self._useless(verdict, losses.describe(), "add data, or start from a model with --init-from")
        return verdict

    def _with_label_score(self, verdict: Verdict, score: LabelScore) -> Verdict:
        if score.calibration:
            verdict = replace(verdict, model_notes={CALIBRATION: score.calibration._asdict()})
        if score.beats_guessing:
            return replace(verdict, lines=[*verdict.lines, score.describe()]) if score.is_validation else verdict
        remedy = (
            "check that the labels follow from the text, or add rows" if score.is_validation else "train for longer"
        )
        return self._useless(verdict, score.describe(), remedy)

    def _useless(self, verdict: Verdict, evidence: str, remedy: str) -> Verdict:
        useless = f"the model has learnt nothing usable: {evidence}. With another --out, {remedy}."
        if self.is_strict:
            raise BadWeights(f"{useless} To get its weights all the same, run again with --no-divergence-guard.")
        return replace(verdict, warning=useless)

    def _require_no_divergence(self, final: RunState, outcome: Outcome | None) -> None:
        guard = final.guard
        if guard.lowest_average_loss is not None and not self.rollback.model_is_sound(final):
            level = guard.watch.far_from(guard.lowest_average_loss)
            raise BadWeights(
                f"the run blew up in its last steps, and the model got worse: on data that it has trained on, the "
                f"{guard.watch.words} is now {level}. {self.rollback.give_up(final)}"
            )
        # A model that overfits, or forgets other text, is worse on validation data alone. A ruined one is on all.
        if (outcome is None or outcome.is_worse) and self.rollback.is_worse_than_at_first(final, outcome is None):
            raise ModelGotWorse(
                f"the run has ruined its model: {f'{outcome.describe()}, and ' if outcome else ''}it got worse even on "
                f"the data of its first step. {self.rollback.give_up(final, to_best=True)}"
            )

    def _best_weights(self, final: RunState, outcome: Outcome | None) -> Verdict:
        """The last ones, unless the step with the lowest loss is better beyond the noise."""
        last = Verdict(final.step, outcome, [outcome.describe()] if outcome else [])
        best, watch, evaluator = final.best_step, final.guard.watch, self.evaluator
        if best is None or best == final.step or not self._has_fallen_behind(final, outcome):
            return last
        if best and not self.saver.newest(lambda saved: saved.step == best):
            left = self._best_weights(final.without_best(), outcome)
            return replace(left, warning=left.warning or f"step {best} did better, but its checkpoint is lost")
        earlier = f"step {best}" if best else "the start"
        of_last = self._scores()
        self.saver.load_step(best)
        is_worse = bool(outcome and outcome.is_worse)
        of_earlier = self._scores()
        reason = _why_more_right(of_earlier, of_last)
        if not evaluator.data.labelled_rows:
            reason = _why_better(of_earlier, of_last, watch, is_worse, self._mean_reply_tokens())
        if reason and best:
            shipped = evaluator.outcome(final, evaluator.metrics(evaluator.model_copy()))
            choice = f"it has the weights of {earlier}, whose validation {reason}"
            return Verdict(best, shipped, [choice, *([shipped.describe()] if shipped else [])])

        self.saver.load_step(final.step)
        if not reason or outcome is None:
            figure = evaluator.objective.describe_best(final.best_valid_loss or 0.0)
            doubt = f"{earlier} had the best validation {figure}, but is not clearly better on {evaluator.basis}"
            return replace(last, lines=[*last.lines, f"it has the last weights: {doubt}"])
        worse = f"the model got worse: {outcome.describe()}, and no step did better than the start."
        if self.is_strict:
            raise ModelGotWorse(
                f"{worse} No model was written or replaced. {WORSE_ADVICE} To get the last weights all the same, run "
                "again with --no-divergence-guard."
            )
        return replace(last, is_worse=True, warning=f"{worse} {WORSE_ADVICE}")

    def _has_fallen_behind(self, final: RunState, outcome: Outcome | None) -> bool:
        """Whether a closer look is worth two more evaluations. Comparing example by example halves the noise."""
        watch, metrics = final.guard.watch, final.latest_figures
        gap = metrics.get(LOSS, math.inf) - (final.best_valid_loss or 0.0)
        return gap > watch.noise(watch.spread(metrics) / 2, self.evaluator.count) or bool(outcome and outcome.is_worse)

    def _mean_reply_tokens(self) -> float | None:
        """Returns None unless the run teaches given replies."""
        sets = self.evaluator.data.held_out_sets
        if not self.evaluator.objective.has_perplexity or any(one.kind != "chat" for one in sets):
            return None
        return sum(one.targets for one in sets) / self.evaluator.count

    def _scores(self) -> PartScores:
        """Scores the engine's weights."""
        evaluator, model = self.evaluator, self.evaluator.model_copy()
        answers = evaluator.by_parts(model, RightAnswers()) if self._mean_reply_tokens() else []
        return PartScores(evaluator.by_parts(model, evaluator.objective), [part[ACCURACY] for part in answers])


class PartScores(NamedTuple):
    """One model's, on each part of the validation set."""

    metrics: list[dict[str, float]]
    right: list[float]  # the share of right answers; empty where there are no given replies


def _is_clear(gains: NDArray[np.float64], least: float) -> bool:
    return gains.mean() > least and difference_interval(gains.tolist())[0] > 0


def _why_more_right(earlier: PartScores, last: PartScores) -> str | None:
    if not earlier.right or not _is_clear(np.subtract(earlier.right, last.right), least=0):
        return None
    return f"answers were {np.mean(earlier.right):.0%} right, against {np.mean(last.right):.0%} at the end"


def _why_better(
    earlier: PartScores, last: PartScores, watch: Watch, is_worse: bool, reply_tokens: float | None
) -> str | None:
    """In words, if `earlier` is clearly better. Where the last weights are worse than the start, a small gain counts.

    A model grows too sure of its wrong answers while it still gains right ones, so its loss misleads about answers.
    """

    if reply_tokens:
        shares = np.mean(earlier.right), np.mean(last.right)
        # A few stock replies that both models know say nothing of the rest.
        if earlier.right != last.right and (max(shares) >= MANY_RIGHT or reply_tokens <= SHORT_REPLY_TOKENS):
            if reason := _why_more_right(earlier, last):
                return reason
            if shares[1] > shares[0] or not is_worse:
                return None
    for judged in (watch, replace(watch, figure=LOSS, words="loss", higher_is_better=False)):
        signed_metrics = [[judged.signed_metric(part) for part in scores.metrics] for scores in (last, earlier)]
        gains = np.subtract(signed_metrics[0], signed_metrics[1])
        if not np.isfinite(signed_metrics[0]).all() or _is_clear(gains, 0 if is_worse else watch.tolerance):
            return f"{judged.words} was better than the last step's by {gains.mean():.3f}"
    return None


def shortfall(outcome: Outcome, losses: NDArray[np.float64], lr: float) -> str | None:
    """If a finished run with these training losses has gained nothing, or has much left to gain."""
    if len(losses) < MIN_STEPS_TO_JUDGE or outcome.is_worse or not ("loss" in outcome.start and "loss" in outcome.end):
        return None
    remedy = f"Train again with more --epochs, or with a higher learning rate, such as --lr {3 * lr:.1g}."
    gain = outcome.start["loss"] - outcome.end["loss"]
    noise = 2 * outcome.spread / outcome.examples**0.5
    if gain <= max(MIN_GAIN_SHARE * abs(outcome.start["loss"]), noise / 2):
        return f"the run gained nothing beyond the noise. {remedy} Or the model knew this data already."
    if gain <= noise:
        return f"{outcome.basis} are too few to tell this gain from noise. Check it on more, with `eval --against`."
    _, _, middle, _, last = np.array_split(losses, 5)
    fall, error = middle.mean() - last.mean(), np.hypot(middle.std(), last.std()) / len(last) ** 0.5
    is_falling = fall > max(STILL_FALLING, 2 * error) and last.mean() > STILL_FALLING
    if outcome.watch.figure != "loss" or not is_falling or outcome.end["loss"] >= OVERFIT_RATIO * last.mean():
        return None
    evidence = f"the loss still fell from {middle.mean():.3f} to {last.mean():.3f} in the run's second half"
    if outcome.examples < MIN_EXAMPLES_TO_SEE_OVERFITTING:
        return (
            f"{evidence}. The model may be far from converged, or be learning its data by heart: {outcome.basis} "
            f"for validation are too few to tell. Are its replies poor? {remedy}"
        )
    return f"the model is far from converged: {evidence}. {remedy}"
