"""Who takes part in each suite."""

from __future__ import annotations

from dataclasses import dataclass, field

OURS, OURS_MUON, RECIPE = "minimind-ds, AdamW", "minimind-ds, Muon", "MiniMind recipe, eager"
TRAINER, TRL = "Trainer", "TRL"
ACCUMULATION_ROWS = 32


@dataclass(frozen=True)
class Contender:
    """One way to train: ours with some flags, or a peer."""

    name: str
    flags: list[str] = field(default_factory=list)
    peer_script: str | None = None  # in the peers' folder; None is minimind-ds itself
    ranks: int = 1
    rows_per_step: int | None = None
    micro_batch_size: int | None = None
    is_lossy: bool = False  # whether its compression changes the loss


def speed(with_peers: bool) -> list[Contender]:
    """Our two optimizers, and the peers."""
    ours = [Contender(OURS), Contender(OURS_MUON, ["--optimizer", "muon"])]
    if not with_peers:
        return ours
    trainers = [
        Contender(f"{TRAINER}, {layout}{label}", ["--compile", "--layout", layout, *zero], "trainer.py")
        for label, zero in (("", []), (", ZeRO-2", ["--zero2"]))
        for layout in ("grouped", "flattened")
    ]
    recipes = [
        Contender(RECIPE, [], "minimind_recipe.py"),
        Contender("MiniMind recipe, compiled", ["--compile"], "minimind_recipe.py"),
    ]
    return [*ours, *recipes, *trainers]


def stage(name: str, with_peers: bool) -> list[Contender]:
    """Ours, and TRL as it is and compiled. Generating makes a compiled TRL compile anew for each length."""
    contenders = [Contender(f"{name}: minimind-ds")]
    if with_peers:
        contenders.append(Contender(f"{name}: {TRL}, eager", [], "trl_stages.py"))
    if with_peers and name != "GRPO":
        contenders.append(Contender(f"{name}: {TRL}, compiled", ["--compile"], "trl_stages.py"))
    return contenders


def scaling_peers() -> list[Contender]:
    """torch's DDP with its two hooks for slow links, and DeepSpeed's own ZeRO-2."""
    return [
        Contender("DDP, bf16 hook", ["--hook", "bf16"], "ddp.py"),
        Contender("DDP, PowerSGD", ["--hook", "powersgd"], "ddp.py", is_lossy=True),
        Contender(f"{TRAINER}, ZeRO-2", ["--compile", "--layout", "grouped", "--zero2"], "trainer.py"),
    ]


def techniques(mixed_precision: bool, two_ranks: bool) -> list[Contender]:
    """Each differs from the first in one thing."""
    contenders = [
        Contender("default"),
        Contender("not compiled", ["--no-compile"]),
        Contender("bucketed", ["--batching", "bucketed"]),
        Contender("padded", ["--batching", "padded"]),
        Contender("padded, not compiled", ["--batching", "padded", "--no-compile"]),
    ]
    if mixed_precision:
        contenders.append(Contender("fp32", ["--precision", "fp32"]))
    contenders += [
        Contender("gradient checkpointing", ["--gradient-checkpointing"]),
        Contender("ZeRO-1", ["--deepspeed-config", "zero1.json"]),
        Contender("ZeRO-3", ["--deepspeed-config", "zero3.json"]),
    ]
    if two_ranks:
        contenders.append(Contender("two ranks", ranks=2))
    return contenders


def accumulation() -> list[Contender]:
    """One step, split in four ways."""
    return [
        Contender(f"{rows} rows x {ACCUMULATION_ROWS // rows}", rows_per_step=ACCUMULATION_ROWS, micro_batch_size=rows)
        for rows in (32, 8, 4, 1)
    ]


def convergence(with_peers: bool) -> list[Contender]:
    """The baseline first. Without the peers, minimind-ds plays the recipe itself."""
    recipe_flags = "--lr 5e-4 --schedule cosine --warmup-steps 0 --weight-decay 0.01 --batching padded --no-compile"
    baseline = (
        Contender(RECIPE, [], "minimind_recipe.py")
        if with_peers
        else Contender("padded baseline", recipe_flags.split())
    )
    return [baseline, *speed(with_peers=False)]
