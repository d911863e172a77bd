"""The training loop: step, evaluate, log, guard, save. It serves pretraining and fine-tuning alike."""

from __future__ import annotations

import math
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

from minimind_ds.errors import RunError
from minimind_ds.model.transformer import Transformer
from minimind_ds.train import device as devices
from minimind_ds.train.divergence import ADVICE, MAX_ROLLBACKS, Span
from minimind_ds.train.evaluation import evaluate, sample_text
from minimind_ds.train.feed import Feed, Work
from minimind_ds.train.job import Job
from minimind_ds.train.journal import Journal
from minimind_ds.train.saving import Saver
from minimind_ds.train.state import RunState
from minimind_ds.train.step import Outcome, Stepper

Ending = Literal["finished", "stopped", "paused"]
MIN_EVAL_STEPS = 200
NORM_WARNING_STEPS = 100
SHOWN_DOCUMENTS = 12


@dataclass
class Loop:
    job: Job
    state: RunState
    stepper: Stepper
    saver: Saver
    journal: Journal
    _next_norm_warning: int = 0

    def run(self) -> Ending:
        job, stop_after = self.job, self.job.settings.stop_after or math.inf
        interrupted = False
        if self._evaluation_due():
            self.journal.amend(*self._evaluate())
        with closing(Feed(job, self.stepper.cluster)) as feed:
            while not (interrupted or job.is_over(self.state) or self.state.step >= stop_after):
                interrupted = self._advance(feed)
        if self.state.step:
            self.saver.save(self.state, must=True)
        if job.is_over(self.state) and not self._evaluation_due():
            self.saver.save_final_model()
            return "finished"
        return "stopped" if self.state.step >= stop_after and not job.is_over(self.state) else "paused"

    def _advance(self, feed: Feed) -> bool:
        """Take one step, with all that is due after it. True if the run must pause."""
        state, started = self.state, time.perf_counter()
        work = feed.take(state, self.stepper.memory.size)
        waited, rate = time.perf_counter() - started, self.job.rate(state)
        self.journal.step = state.step + 1
        outcome = self.stepper.run(work, rate, state.updates, self.saver.is_due(state.step + 1))
        if outcome is None:
            self.journal.step = state.step
            return True
        figures = self._figures(work, outcome, rate, time.perf_counter() - started, waited)
        state.step += 1
        state.updates += outcome.grad_norm is not None
        state.tokens += work.step.targets
        state.position = self.job.sampler.beyond(work.step.end, state.guard.passed_over)
        self._observe(work, outcome)
        if trouble := state.guard.trouble:
            self._roll_back(trouble)
            return outcome.stop_requested
        evaluation, sample = self._evaluate() if self._evaluation_due() else ({}, None)
        self.journal.record(state, figures | evaluation, sample)
        if outcome.save_requested or state.best_step == state.step:
            self.saver.save(state, must=False)
        return outcome.stop_requested or self._evaluation_due()

    def _figures(self, work: Work, outcome: Outcome, rate: float, seconds: float, waited: float) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": rate,
            "tokens": work.step.targets,
            "tokens_per_second": work.step.targets / seconds,
            "fill": work.fill,
            "memory_bytes": outcome.memory_bytes,
            "data_wait": waited / seconds,
            "communication": outcome.communication_seconds / seconds,
            "context": work.context,
        }
        if scaler := self.stepper.engine.loss_scaler():
            figures["loss_scale"] = scaler["cur_scale"]
        if outcome.grad_norm is None:
            figures["skipped"] = "loss_scale" if outcome.loss_scale_skip else "non_finite"
        return figures

    def _observe(self, work: Work, outcome: Outcome) -> None:
        step, guard, warn = self.state.step, self.state.guard, self.journal.console.warn
        if outcome.loss_scale_skip:
            guard.loss_scale_skips += 1
            self.journal.event("loss_scale", f"skipped while fp16 finds its scale ({guard.loss_scale_skips} so far)")
            return
        guard.observe(Span(step, work.step.start, work.step.end), None if outcome.grad_norm is None else outcome.loss)
        if outcome.grad_norm is None:
            documents = work.step.documents
            self.journal.event("documents", " ".join(map(str, documents)))
            warn(
                f"step {step} is not finite and changes no weight ({guard.non_finite_steps} so far). Its documents, "
                f"all listed in events.jsonl: {', '.join(map(str, documents[:SHOWN_DOCUMENTS]))}"
            )
        elif outcome.grad_norm > self.job.settings.grad_norm_warning and step >= self._next_norm_warning:
            self._next_norm_warning = step + NORM_WARNING_STEPS
            warn(f"step {step} has a gradient norm of {outcome.grad_norm:.3g}. If that lasts, lower --lr.")

    def _roll_back(self, trouble: str) -> None:
        failed = self.state
        self.state = self.saver.roll_back(failed)
        if failed.guard.rollbacks < MAX_ROLLBACKS:
            self.journal.console.warn(
                f"{trouble}: rolling back from step {failed.step} to {self.state.step}, and passing over their data "
                f"(rollback {self.state.guard.rollbacks} of {MAX_ROLLBACKS})"
            )
        self.journal.continue_from(self.state.step)
        if failed.guard.rollbacks >= MAX_ROLLBACKS:
            raise RunError(
                f"the run diverges: {trouble}, after {MAX_ROLLBACKS} rollbacks. "
                f"It resumes from the healthy checkpoint of step {self.state.step}. {ADVICE}"
            )

    def _evaluation_due(self) -> bool:
        job, state = self.job, self.state
        if job.data.valid is None or state.step in (0, state.evaluated_step):
            return False
        whole_run = job.recipe.estimated_steps(job.data.train.targets, job.steps_per_epoch)
        return state.step % (job.settings.eval_every or max(MIN_EVAL_STEPS, whole_run // 10)) == 0 or job.is_over(state)

    def _evaluate(self) -> tuple[dict[str, float], str | None]:
        """Nothing if a stop request cuts it short; it then stays due."""
        job, state, stepper, valid = self.job, self.state, self.stepper, self.job.data.valid
        assert valid is not None
        cluster, tokenizer = stepper.cluster, job.origin.tokenizer
        model = Transformer(job.origin.shape, stepper.engine.weights(cluster.device), cluster.device)
        # The checked kernel, but not compiled: the held-out set is too small to repay a second compilation.
        model.use(stepper.memory.model.path.uncompiled())
        rows = stepper.memory.size.micro_batch_size
        result = evaluate(model, valid, tokenizer, cluster, rows, job.precision, lambda: stepper.stop.reason)
        if result is None:
            return {}, None
        state.evaluated_step, loss = state.step, result["loss"]
        sample = None
        if cluster.is_leader and math.isfinite(loss):
            try:
                sample = sample_text(model, valid, tokenizer)
            except Exception as error:  # a sample is only for show
                self.journal.console.warn(f"no sample at step {state.step} ({type(error).__name__}: {error})")
        del model
        devices.release_memory(cluster.device)
        if loss < (math.inf if state.best_valid_loss is None else state.best_valid_loss):
            state.best_step, state.best_valid_loss = state.step, loss
        target = job.settings.target_perplexity
        if target and state.target_step is None and result["perplexity"] <= target:
            state.target_step = state.step
            self.journal.announce(
                "target", f"perplexity {target:g} reached at step {state.step}, {state.tokens:,} tokens"
            )
        return {f"valid_{name}": result[name] for name in ("loss", "perplexity", "bits_per_byte")}, sample
