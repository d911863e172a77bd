"""What looks wrong in a run's metrics, and what to change."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from minimind_ds.run_files import SKIP_CODES, Columns

MIN_STEPS = 20
MIN_EXPERT_LOAD = 0.1
MIN_VARIED_GROUPS = 0.1
FILL_OF_PACKED = (
    "The rows are packed already, so the examples fit them badly, or there are too few rows for the ranks. Try "
    "--batching bucketed, another --max-seq-len, or a step whose rows the ranks divide."
)


def series(metrics: Columns, key: str, first_step: int = 0) -> NDArray[np.float64]:
    """One metric's values, where it has any."""
    values = metrics.get(key, np.zeros(0))[first_step:]
    return values[~np.isnan(values)]


def _preference(metrics: Columns, tenth: int) -> Iterator[tuple[str, str]]:
    """DPO's loss starts at ln 2, where the model is its own reference."""
    losses = series(metrics, "loss")
    if len(losses) >= MIN_STEPS and (late := losses[-tenth:].mean()) > 0.99 * np.log(2):
        remedy = "Raise --lr, and see with prepare --show 3 that the sides differ in a way that the model can learn."
        yield (
            "No preference learnt",
            f"The loss began at 0.693 and is now {late:.3f}. {'Lower --lr.' if late > 1.05 * np.log(2) else remedy}",
        )


def _reinforcement(metrics: Columns, tenth: int) -> Iterator[tuple[str, str]]:
    rewards, varied = series(metrics, "reward"), series(metrics, "varied_groups")
    if len(rewards) < MIN_STEPS:
        return
    early, late = rewards[:tenth].mean(), rewards[-tenth:].mean()
    if late <= early:
        yield (
            "Reward not rising",
            f"The reward went from {early:.3f} to {late:.3f}. If it fell, lower --lr or set --kl-weight; if it is "
            "flat, raise --lr, and read the sample replies.",
        )
    if (share := varied[-tenth:].mean()) < MIN_VARIED_GROUPS:
        yield (
            "Little left to learn from",
            f"The rewards differ in only {share:.0%} of the groups, and the others teach nothing. Use prompts that "
            "the model gets right only sometimes, or raise --group-size or --temperature.",
        )


def collapsed_experts(load: list[list[float]]) -> Iterator[tuple[str, str]]:
    """`load` is each expert's share of the tokens, as [layers][experts]."""
    idle = [
        f"expert {expert} of layer {layer}"
        for layer, shares in enumerate(load)
        for expert, share in enumerate(shares)
        if share * len(shares) < MIN_EXPERT_LOAD
    ]
    if idle:
        yield (
            "Collapsed routing",
            f"Under {MIN_EXPERT_LOAD:.0%} of an even share of the tokens goes to {', '.join(idle)}. "
            "If that lasts, lower --lr, or raise --warmup-steps.",
        )


def diagnose(metrics: Columns, norm_threshold: float = 10.0, batching: str = "packed") -> Iterator[tuple[str, str]]:
    """Yield (the trouble, its evidence and remedy)."""
    steps = len(series(metrics, "step"))
    losses, norms, held_out = (series(metrics, key) for key in ("loss", "grad_norm", "valid_loss"))
    tenth = max(5, len(losses) // 10)
    early, late = (losses[:tenth].mean(), losses[-tenth:].mean()) if len(losses) else (0, 0)
    has_rollouts = "reward" in metrics  # then the loss stays near 0, however the run fares
    if has_rollouts:
        yield from _reinforcement(metrics, tenth)
    elif "reward_accuracy" in metrics:
        yield from _preference(metrics, tenth)
    elif len(losses) >= MIN_STEPS and late > 0.99 * early:
        yield (
            "Not converging",
            f"The loss went from {early:.3f} to {late:.3f}. If it jumps about, lower --lr; if it is flat, raise it, "
            "and look at the data with prepare --show 3.",
        )
    if len(norms) >= 5 and (recent := float(np.median(norms[-tenth:]))) > min(
        norm_threshold, 10 * float(np.median(norms))
    ):
        yield (
            "Exploding gradients",
            f"The gradient norm is now about {recent:.3g}. Lower --lr, or raise --warmup-steps.",
        )
    skips = series(metrics, "skipped")
    non_finite = np.count_nonzero(skips == SKIP_CODES["non_finite"])
    if non_finite > max(1, steps / 100) or len(skips) > max(10, steps / 20):
        yield (
            "Many skipped steps",
            f"{len(skips)} of {steps} changed nothing. Lower --lr, or use --precision bf16.",
        )
    if not has_rollouts and len(held_out) >= 2 and held_out[-1] > 1.02 * held_out.min() and late < early:
        yield (
            "Overfitting",
            f"The held-out loss rose from {held_out.min():.3f} to {held_out[-1]:.3f} while the training loss fell. "
            "Use RUN/best, fewer epochs or more data.",
        )
    # The first step waits for data and connections once, which says nothing of the rest.
    waiting, filled, talking = (series(metrics, key, first_step=1) for key in ("data_wait", "fill", "communication"))
    if len(waiting) and np.mean(waiting) > 0.05:
        yield "Starved of data", f"{np.mean(waiting):.0%} of the time goes on waiting. Put --cache-dir on a local disk."
    if not has_rollouts and len(filled) and np.median(filled) < 0.8:
        yield (
            "Low fill",
            f"Only {np.median(filled):.0%} of the computed positions are real. "
            + (FILL_OF_PACKED if batching == "packed" else "Use --batching packed."),
        )
    if len(talking) and np.mean(talking) > 0.2:
        yield (
            "Time lost to communication",
            f"{np.mean(talking):.0%} of a step goes on reducing and on waiting for other ranks. Raise "
            "--tokens-per-step, and time the network with doctor under the launcher.",
        )
