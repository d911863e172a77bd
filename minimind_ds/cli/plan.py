"""`minimind-ds plan`."""

from __future__ import annotations

from typing import Any

from pydantic import Field, PositiveInt, model_validator

from minimind_ds.cli.output import JsonFlag, note, print_json, print_table
from minimind_ds.config.settings import JobSettings
from minimind_ds.config.units import Rate, Seconds, Size, show_bytes, show_count, show_rate, show_seconds


class Flags(JobSettings):
    """Batch arithmetic, memory, time and cost of a run, without training. --data adds steps and fill."""

    ranks: PositiveInt | None = None
    """How many GPUs, on all machines together. Default: what the JSON implies, else one for each machine."""
    nodes: PositiveInt = 1
    """How many machines."""
    link: Rate | None = None
    """The speed between machines, such as 1Gbit, or else between GPUs. Default: 10Gbit, or what suits the card."""
    step_time: Seconds | None = None
    """What a whole step takes on one device, as you have measured it. It takes the place of --card's estimate."""
    card: str | None = None
    """A card to estimate for, such as 3090, 4090, t4, a100 or h100."""
    hours: float | None = Field(default=None, gt=0, le=10_000)
    """Recommend a model, a length and the command for this time on --card. Then --tokens is how many the data has."""
    data_size: Size | None = None
    """For --hours: the size of the data once unpacked, such as 1.5GB."""
    as_json: JsonFlag = False

    @model_validator(mode="after")
    def _hours_are_plannable(self) -> Flags:
        if self.hours and not self.card:
            raise ValueError("--hours needs --card")
        if self.hours and (self.steps or self.epochs or self.step_time):
            raise ValueError("--hours chooses the run's length and step; leave out --steps, --epochs and --step-time")
        if self.data_size and (self.tokens or not self.hours):
            raise ValueError("--data-size goes with --hours, in place of --tokens")
        return self


COMMON = [
    "data",
    "model",
    "init_from",
    "epochs",
    "tokens",
    "card",
    "ranks",
    "nodes",
    "link",
    "hours",
    "price_per_hour",
    "deepspeed_config",
]
GROUPS = {"common": COMMON}


def _print_recommendation(best: dict[str, Any]) -> None:
    ratio = f"{best['tokens_per_parameter']:,.1f}" if best["tokens_per_parameter"] >= 0.1 else "under 0.1"
    length = f"{show_count(best['tokens'])} tokens, {ratio} a parameter"
    rows = [("recommended", f"{best['model']} for {length}")]
    if best["data_tokens"] is not None:
        rows.append(("data", f"about {show_count(best['data_tokens'])} tokens, seen {best['epochs']:.2g} times"))
        rows.append(("tokenising", f"about {show_seconds(best['tokenising_seconds'])}, before training"))
    print_table([*rows, ("command", best["command"])])
    print()


def _describe_link(link: dict[str, Any], has_timing: bool) -> str:
    sender = "node" if link["nodes"] > 1 else "GPU"
    line = f"compression {link['compression']}: a {sender} sends {show_bytes(link['sent_bytes'])} a step, which takes "
    line += f"{show_seconds(link['link_seconds'])} at {show_rate(link['link_bytes_per_second'])}"
    return f"{line}, and adds {show_seconds(link['waiting_seconds'])} to it" if has_timing else line


def run(flags: Flags) -> int:
    """Do the command, and return its exit status."""
    from minimind_ds.checks.machines import Machines
    from minimind_ds.checks.plan import make_plan, plan_for_hours
    from minimind_ds.runs.merge import of_call

    machines = Machines(flags.ranks, flags.nodes, flags.card, flags.link, flags.step_time)
    if flags.hours:
        plan = plan_for_hours(of_call(flags), note, machines, flags.hours, flags.data_size)
    else:
        plan = make_plan(of_call(flags), note, machines)
    if flags.as_json:
        print_json(plan)
        return 0
    if flags.hours:
        _print_recommendation(plan["recommendation"])
    unknown_fill = "depends on the replies" if flags.reward else "give --data"
    rows = [
        ("model", f"{plan['parameters']:,} parameters, {plan['precision']}, ZeRO-{plan['stage']}"),
        ("batch", f"{plan['batch']}; {plan['tokens_per_step']:,} tokens"),
        ("learning rate", f"{plan['lr']:.3g}, {plan['optimizer']}"),
        ("steps", f"{plan['steps']:,}" if plan["steps"] else "give --data, --tokens or --steps"),
        ("reductions", f"{plan['reductions_per_step']} a step"),
        ("fill", ", ".join(f"{mode} {share:.1%}" for mode, share in plan["fill"].items()) or unknown_fill),
        ("memory a rank", ", ".join(f"{part} {show_bytes(size)}" for part, size in plan["memory_bytes"].items())),
    ]
    if timing := plan["step_time"]:
        on_card, on_host, update = (timing[f"{part}_seconds"] * 1000 for part in ("device", "host", "update"))
        passes = f"{on_card:,.0f} ms"
        if on_host:
            passes = f"the longer of about {passes} on the card and {on_host:,.0f} ms on the host"
        rows.append(("a step", f"{passes}, then {update:,.0f} ms for the update" if update else passes))
    if link := plan["communication"]:
        rows.append(("link", _describe_link(link, has_timing=bool(timing))))
    if seconds := plan["estimated_seconds"]:
        rows.append(("time", f"about {show_seconds(seconds)}"))
    if cost := plan["estimated_cost"]:
        rows.append(("cost", f"about {cost:,.2f}"))
    rows += [("why", reason) for reason in plan["reasons"]]
    print_table(rows + [("note", message) for message in plan["notes"]])
    print("\nthe same step, divided in other ways:")
    fits = {None: "", True: "fits", False: "too large"}
    ways = [
        (way["micro_batch_size"], way["accumulation_steps"], show_bytes(way["memory_bytes"]), fits[way["fits"]])
        for way in plan["splits"]
    ]
    print_table([("micro-batch", "accumulation", "memory", flags.card or ""), *ways])
    return 0
