"""What looks wrong in a run's metrics, and what to change."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from minimind_ds.objectives.objective import Objective
from minimind_ds.run_files import SKIP_CODES, Columns, series

MIN_EXPERT_LOAD = 0.1
FILL_OF_PACKED = (
    "The rows are packed already, so the examples fit them badly, or there are too few rows for the ranks. Try "
    "--batching bucketed, another --max-seq-len, or a step whose rows the ranks divide."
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


def diagnose(
    metrics: Columns, objective: type[Objective] = Objective, norm_threshold: float = 10.0, batching: str = "packed"
) -> Iterator[tuple[str, str]]:
    """Yield (the trouble, its evidence and remedy)."""
    yield from objective.troubles(metrics)
    steps, norms = len(series(metrics, "step")), series(metrics, "grad_norm")
    tenth = max(5, steps // 10)
    first, recent = (float(np.median(part)) if len(norms) >= 5 else 0.0 for part in (norms[:tenth], norms[-tenth:]))
    # A norm that was as high at the start comes from the data, and a lower rate would only slow the run.
    if recent > first and recent > min(norm_threshold, 10 * float(np.median(norms))):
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
    # The first step waits for data and connections once, which says nothing of the rest.
    waiting, filled, talking = (series(metrics, key, first_step=1) for key in ("data_wait", "fill", "communication"))
    if len(waiting) and np.mean(waiting) > 0.05:
        yield "Starved of data", f"{np.mean(waiting):.0%} of the time goes on waiting. Put --cache-dir on a local disk."
    if not objective.repacks_steps and len(filled) and np.median(filled) < 0.8:
        yield (
            "Low fill",
            f"Only {np.median(filled):.0%} of the computed positions are real. "
            + (FILL_OF_PACKED if batching == "packed" else "Use --batching packed."),
        )
    if len(talking) and np.mean(talking) > 0.2:
        yield (
            "Time lost to communication",
            f"{np.mean(talking):.0%} of a step goes on waiting for the link and for other ranks. Under the launcher, "
            "doctor times the link, and says how many machines are worth having.",
        )
