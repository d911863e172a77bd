"""Build the loop's parts from a run's specification, giving each only what it uses."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any

import torch

from minimind_ds.config import engine_config
from minimind_ds.config.cards import find_card
from minimind_ds.config.settings_file import flags_of_run
from minimind_ds.data.store.token_store import StoreDamaged
from minimind_ds.errors import InputError
from minimind_ds.job.checkpoint import Checkpoint
from minimind_ds.job.spec import RunSpec
from minimind_ds.job.state import RunState
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.objective import Objective
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.checkpoint.model_files import ModelFiles
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.engine.engine import Engine
from minimind_ds.train.evaluation import Evaluator
from minimind_ds.train.feed import Feed
from minimind_ds.train.guards.probe import Probe
from minimind_ds.train.guards.rollback import Rollback
from minimind_ds.train.guards.warm_up import WarmUp, paths_to_try
from minimind_ds.train.logs.console import Console, deepspeed_log
from minimind_ds.train.logs.journal import Journal
from minimind_ds.train.logs.overview import Overview
from minimind_ds.train.logs.run_folder import RunFolder
from minimind_ds.train.loop import Loop
from minimind_ds.train.memory import MemoryGuard
from minimind_ds.train.step import Stepper


class Assembly:
    """What needs closing afterwards goes onto `cleanup`."""

    def __init__(
        self,
        spec: RunSpec,
        cluster: Cluster,
        stop: StopRequest,
        console: Console,
        folder: RunFolder | None,
        cleanup: ExitStack,
        objective: Objective,
    ) -> None:
        self._spec = spec
        self._cluster = cluster
        self._stop = stop
        self._console = console
        self._folder = folder
        self._cleanup = cleanup
        self._objective = objective
        self.memory = MemoryGuard(spec.job.size, spec.settings.gradient_checkpointing, spec.memory_limit, console.warn)
        self.journal = Journal(folder, console, spec, self._peak_flops())

    def build_loop(self, resumed: Checkpoint | None) -> Loop:
        """Warm up, start DeepSpeed, load the weights, and show the first screen."""
        spec, job, cluster, journal = self._spec, self._spec.job, self._cluster, self.journal
        state = resumed.state.resumed_with(spec.first_state) if resumed else spec.first_state
        self._open_logs(state)
        torch.manual_seed(spec.sampler.seed)

        objective = self._objective
        began = time.monotonic()
        warm_up = WarmUp(job.footprint, objective, self.memory, cluster, self._console, self._stop)
        model = self._ready_model(warm_up)
        warm_up_seconds = round(time.monotonic() - began, 1)

        recipe = job.schedule.recipe
        config = engine_config.build(
            spec.file, self.memory.size, job.precision, recipe.gradient_clipping, job.footprint.trainable
        )
        engine = Engine(model, objective, config, recipe, job.precision, cluster, warm_up.muon_dtype(recipe.version))
        self._cleanup.callback(engine.close)
        saver = self._saver(engine)
        saver.load(resumed)
        saver.save_base()

        with suppress(StoreDamaged):  # the step that needs the damaged part will say so, and save
            journal.last_step = job.schedule.last_step(state, spec.sampler)
        overview = Overview(
            spec,
            self.memory.size,
            self.memory.checkpointing,
            model.path,
            devices.name(cluster.device),
            journal.last_step,
        )
        self._show(overview, resumed)
        if self._folder:
            timing = {"warm_up_seconds": warm_up_seconds, "ready_at": round(time.time(), 1)}
            record = overview.for_run_json(config)
            if resumed:
                record["settings"] |= self._first_model_flags()
            self._folder.update(**record, **timing)
        journal.continue_from(state.step)

        feed = self._cleanup.enter_context(closing(Feed(spec.sampler, job.batching, cluster.rank, cluster.device)))
        probe = Probe(spec.sampler, objective, engine.model_copy, job.precision, self.memory, cluster)
        return Loop(
            state=state,
            stop_after=spec.settings.stop_after or math.inf,
            schedule=job.schedule,
            stepper=Stepper(engine, objective, feed, self.memory, cluster, self._stop),
            evaluator=self._evaluator(engine, objective),
            rollback=Rollback(saver, journal, probe, spec.first_state, spec.settings.divergence_guard),
            saver=saver,
            journal=journal,
        )

    def _first_model_flags(self) -> dict[str, Any]:
        """Those that this resume has left out. Whoever repeats the run from its run.json needs them."""
        settings = self._spec.settings
        try:
            earlier = flags_of_run(settings.out, type(settings).model_fields)
        except InputError:  # run.json was lost
            return {}
        return {name: earlier.get(name) for name in ("init_from", "model", "tokenizer") if not getattr(settings, name)}

    def _peak_flops(self) -> float | None:
        device = self._cluster.device
        card = find_card(devices.name(device)) if device.type == "cuda" else None
        if (
            self._spec.job.method.lora or self._objective.loss_by_token
        ):  # a token's FLOPs are known only for plain training
            return None
        return card.peak_tflops * 1e12 * self._cluster.size if card else None

    def _open_logs(self, state: RunState) -> None:
        self._cleanup.callback(self.journal.close)
        self.journal.set_step(state.step)
        self._console.pass_warnings_to(lambda message: self.journal.event("warning", message))
        path = self._spec.settings.out / "logs" / f"rank-{self._cluster.rank}.log"
        self._cleanup.enter_context(deepspeed_log(path, self._console))

    def _ready_model(self, warm_up: WarmUp) -> Transformer:
        job, compiled = self._spec.job, self._spec.settings.compile
        if compiled and job.zero_stage == 3:
            self._console.say("note: ZeRO stage 3 runs uncompiled, since it gathers weights inside each block")
            compiled = False
        fixed_shape = job.batching == "packed" and not self._objective.reply_budget  # replies fill any number of rows
        paths = paths_to_try(
            self._cluster.device, job.precision, compiled, fixed_shape, self._spec.start.shape.head_dim
        )
        with self.memory.quietly() if job.fits_micro_batch else nullcontext():
            return warm_up.ready_model(paths)

    def _saver(self, engine: Engine) -> Saver:
        spec = self._spec
        return Saver(
            spec.settings.out,
            save_every=spec.settings.save_every,
            engine=engine,
            cluster=self._cluster,
            journal=self.journal,
            sampler=spec.sampler,
            first_weights=spec.first_weights,
            model_files=ModelFiles(spec),
        )

    def _evaluator(self, engine: Engine, objective: Objective) -> Evaluator:
        spec = self._spec
        return Evaluator(
            data=spec.data,
            objective=objective,
            tokenizer=spec.start.tokenizer,
            model_copy=engine.model_copy,
            precision=spec.job.precision,
            schedule=spec.job.schedule,
            every=spec.settings.eval_every,
            target_perplexity=spec.settings.target_perplexity,
            memory=self.memory,
            cluster=self._cluster,
            stop=self._stop,
            warn=self._console.warn,
        )

    def _show(self, overview: Overview, resumed: Checkpoint | None) -> None:
        for topic, line in overview.summary().items():
            self._console.say(f"{topic:<7} " + line.replace("\n", "\n" + " " * 8))
        for remark in self._spec.data.remarks:
            self.journal.announce("note", f"note: {remark}")
        for warning in overview.warnings():
            self._console.warn(warning)
        if resumed:
            self.journal.announce("resume", f"resuming from step {resumed.state.step}")
            if changes := resumed.state.describe_changes(self._spec.first_state):
                self.journal.announce("change", f"changed since the checkpoint: {'; '.join(changes)}")
