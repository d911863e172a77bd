"""What looks wrong in a run's metrics, and what to change."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import mean, median
from typing import Any

MIN_STEPS = 20
Records = list[dict[str, Any]]


def series(records: Records, key: str) -> list[float]:
    """One metric's values, where it has any."""
    return [record[key] for record in records if isinstance(record.get(key), int | float)]


def diagnose(records: Records, norm_threshold: float = 10.0) -> Iterator[tuple[str, str]]:
    """Yield (the trouble, its evidence and remedy)."""
    losses, norms, held_out = (series(records, key) for key in ("loss", "grad_norm", "valid_loss"))
    tenth = max(5, len(losses) // 10)
    early, late = (mean(part or [0]) for part in (losses[:tenth], losses[-tenth:]))
    if len(losses) >= MIN_STEPS and late > 0.99 * early:
        yield (
            "Not converging",
            f"The loss went from {early:.3f} to {late:.3f}. If it jumps about, lower --lr; if it is flat, raise it, "
            "and look at the data with prepare --show 3.",
        )
    if len(norms) >= 5 and (recent := median(norms[-tenth:])) > min(norm_threshold, 10 * median(norms)):
        yield (
            "Exploding gradients",
            f"The gradient norm is now about {recent:.3g}. Lower --lr, or raise --warmup-steps.",
        )
    skips = [record["skipped"] for record in records if "skipped" in record]
    if skips.count("non_finite") > max(1, len(records) / 100) or len(skips) > max(10, len(records) / 20):
        yield (
            "Many skipped steps",
            f"{len(skips)} of {len(records)} changed nothing. Lower --lr, or use --precision bf16.",
        )
    if len(held_out) >= 2 and held_out[-1] > 1.02 * min(held_out) and late < early:
        yield (
            "Overfitting",
            f"The held-out loss rose from {min(held_out):.3f} to {held_out[-1]:.3f} while the training loss fell. "
            "Use the best checkpoint, fewer epochs or more data.",
        )
    # The first step waits for data and connections once, which says nothing of the rest.
    waiting, filled, talking = (series(records[1:], key) for key in ("data_wait", "fill", "communication"))
    if waiting and mean(waiting) > 0.05:
        yield "Starved of data", f"{mean(waiting):.0%} of the time goes on waiting. Put --cache-dir on a local disk."
    if filled and median(filled) < 0.8:
        yield (
            "Low fill",
            f"Only {median(filled):.0%} of the computed positions are real. Use --batching packed, "
            "and a step whose rows the ranks divide.",
        )
    if talking and mean(talking) > 0.2:
        yield (
            "Time lost to communication",
            f"{mean(talking):.0%} of a step goes on reducing and on waiting for other ranks. Raise "
            "--tokens-per-step, and time the network with doctor under the launcher.",
        )
