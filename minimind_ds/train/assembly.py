"""Build the loop's parts from a run's specification, giving each only what it uses."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, nullcontext, suppress

import torch

from minimind_ds.data.sample.examples import Style
from minimind_ds.data.store.token_store import StoreDamaged
from minimind_ds.model import int8
from minimind_ds.model.transformer import ComputePath, Transformer
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import Objective
from minimind_ds.recipe.link import Link, Load
from minimind_ds.runs.checkpoint import Checkpoint
from minimind_ds.runs.compression import Choice, timed_choice
from minimind_ds.runs.merge import OF_ONE_CALL, Invocation
from minimind_ds.runs.spec import RunSpec
from minimind_ds.runs.state import RunState
from minimind_ds.runtime import device as devices
from minimind_ds.runtime import link_speed
from minimind_ds.runtime.cards import find_card
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.checkpoint.folders import Checkpoints
from minimind_ds.train.checkpoint.model_files import ModelFiles
from minimind_ds.train.checkpoint.saver import Saver
from minimind_ds.train.engine.engine import Engine
from minimind_ds.train.evaluator import Evaluator
from minimind_ds.train.guards.preflight import Preflight, paths_to_try
from minimind_ds.train.guards.rollback import Probe, Rollback
from minimind_ds.train.guards.verdict import Judge
from minimind_ds.train.loader import StepLoader
from minimind_ds.train.logs.console import Console, deepspeed_log
from minimind_ds.train.logs.logger import RunLogger
from minimind_ds.train.logs.overview import Overview
from minimind_ds.train.logs.run_folder import RunFolder
from minimind_ds.train.loop import Loop
from minimind_ds.train.memory import MemoryGuard
from minimind_ds.train.step import Stepper
from minimind_ds.zero import engine_config
from minimind_ds.zero.precision import asks_for_fp32

MIN_WIDTH_TO_TRY_INT8 = 512  # the trial compiles a second time, which a narrower model's short run would not repay


class Assembly:
    """What needs closing afterwards goes onto `cleanup`."""

    def __init__(
        self,
        spec: RunSpec,
        call: Invocation,
        cluster: Cluster,
        stop: StopRequest,
        console: Console,
        folder: RunFolder | None,
        cleanup: ExitStack,
        objective: Objective,
        checkpoints: Checkpoints,
    ) -> None:
        self._checkpoints = checkpoints
        self._spec = spec
        self._call = call
        self._cluster = cluster
        self._stop = stop
        self._console = console
        self._folder = folder
        self._cleanup = cleanup
        self._objective = objective
        checkpointing = spec.config.settings.gradient_checkpointing
        self.memory = MemoryGuard(spec.job.size, checkpointing, spec.memory_limit, self._warn_of_fallback)
        self.logger = RunLogger(folder, console, spec, self._peak_flops())

    def build_loop(self, resumed: Checkpoint | None) -> Loop:
        """Warm up, start DeepSpeed, load the weights, and show the first screen."""
        spec, job, cluster, logger = self._spec, self._spec.job, self._cluster, self.logger
        config = spec.config
        state = spec.going_on_from(resumed.state) if resumed else spec.first_state
        self._open_logs(state)
        torch.manual_seed(spec.sampler.seed)

        objective = self._objective
        began = time.monotonic()
        preflight = Preflight(
            job.memory_estimate, objective, self.memory, cluster, self._console.say, self._warn_of_fallback, self._stop
        )
        model, int8_on = self._ready_model(preflight, state)
        compression = job.compression or self._timed_compression(preflight, model, resumed)
        warm_up_seconds = round(time.monotonic() - began, 1)

        recipe, precision = config.recipe, config.precision
        for_deepspeed = engine_config.build(
            config.file, self.memory.size, precision, recipe.gradient_clipping, job.memory_estimate.trainable
        )
        muon_dtype = preflight.muon_dtype()
        del preflight  # it holds a whole gradient
        engine = Engine(
            model,
            objective,
            for_deepspeed,
            recipe,
            precision,
            cluster,
            muon_dtype,
            compression.level,
            self._warn_of_fallback,
        )
        self.memory.recompiles = model.path.compiled and model.path.fixed_shape
        self._cleanup.callback(engine.close)
        saver = self._saver(engine, compression, int8_on)
        saver.load(resumed)
        saver.save_base()

        with suppress(StoreDamaged):  # the step that needs the damaged part will say so, and save
            logger.last_step = job.schedule.last_step(state, spec.sampler)
        overview = Overview(
            spec,
            self.memory.size,
            self.memory.checkpointing,
            model.path,
            devices.name(cluster.device),
            logger.last_step,
            state.step,
            compression,
        )
        self._show(overview, resumed)
        if self._folder:
            timing = {"warm_up_seconds": warm_up_seconds, "ready_at": round(time.time(), 1)}
            record = overview.for_run_json(for_deepspeed)
            record["settings"] |= {name: self._call.flags.get(name) for name in sorted(OF_ONE_CALL)}
            self._folder.update(**record, flags=self._call.flags, **timing)
        logger.continue_from(state.step)

        loader = StepLoader(spec.sampler, config.settings.batching, cluster.rank, cluster.device)
        self._cleanup.callback(loader.close)
        probe = Probe(spec.sampler, objective, engine.model_copy, precision, self.memory, cluster)
        rollback, evaluator = Rollback(saver, logger, probe, spec), self._evaluator(engine, objective)
        return Loop(
            state=state,
            stop_after=self._call.stop_after or math.inf,
            schedule=job.schedule,
            stepper=Stepper(engine, objective, loader, self.memory, cluster, self._stop),
            evaluator=evaluator,
            rollback=rollback,
            judge=Judge(rollback, evaluator, saver, is_strict=config.settings.divergence_guard),
            saver=saver,
            logger=logger,
        )

    def _warn_of_fallback(self, message: str) -> None:
        """The run goes on in a slower way than it was asked to, which a benchmark must know."""
        self._console.warn(message)
        if self._folder:
            with suppress(OSError):
                self._folder.update(fallbacks=[*self._folder.info.get("fallbacks", []), message])

    def _peak_flops(self) -> float | None:
        device = self._cluster.device
        card = find_card(devices.name(device)) if device.type == "cuda" else None
        # A token's FLOPs are known only for plain training.
        if self._spec.job.method.lora or self._objective.loss_by_token:
            return None
        return card.peak_tflops * 1e12 * self._cluster.size if card else None

    def _open_logs(self, state: RunState) -> None:
        self._cleanup.callback(self.logger.close)
        self.logger.set_step(state.step)
        self._console.pass_warnings_to(lambda message: self.logger.event("warning", message))
        path = self._call.out / "logs" / f"rank-{self._cluster.rank}.log"
        self._cleanup.enter_context(deepspeed_log(path, self._console))

    def _ready_model(self, preflight: Preflight, state: RunState) -> tuple[Transformer, dict[str, bool]]:
        """Also returns what --matmul auto has found on each kind of device so far."""
        job, config, compiled = self._spec.job, self._spec.config, self._spec.config.settings.compile
        is_auto, int8_on = config.settings.matmul == "auto" and self._may_try_int8(state), state.int8_on
        devices_name = self._devices_for_int8() if is_auto else ""
        wants_int8 = int8_on.get(devices_name, False) if is_auto else config.settings.matmul == "int8"
        if compiled and config.zero_stage == 3:
            self._console.say("note: ZeRO stage 3 runs uncompiled, since it gathers weights inside each block")
            compiled = False
        fixed_shape = config.settings.batching == "packed" and not self._objective.repacks_steps
        wanted = ComputePath(
            compiled=compiled,
            fixed_shape=fixed_shape,
            overlaps=self._cluster.size > 1 and not engine_config.why_no_exchange(config.file, config.precision),
            int8=compiled and wants_int8,
            cuda_graphs=self._cluster.device.type == "cuda"
            and job.suits_cuda_graphs(self._objective, self.memory.limit),
        )
        length = job.memory_estimate.max_seq_len
        paths = paths_to_try(wanted, self._cluster.device, config.precision, config.shape.head_dim, length)
        with self.memory.quietly() if job.fits_micro_batch else nullcontext():
            model = preflight.ready_model(paths, self._styles())
        if is_auto and devices_name not in int8_on:
            preflight.take_int8_if_faster(model)
            int8_on = int8_on | {devices_name: model.path.int8}
        if model.path.int8 and int8.lacks_vnni(model.device):
            self._console.say("note: this CPU lacks AVX-512 VNNI, so --matmul plain would be far faster")
        return model, int8_on

    def _devices_for_int8(self) -> str:
        """A virtual machine may give CPUs with and without VNNI the same name."""
        device = self._cluster.device
        kinds = self._cluster.gather(devices.name(device) + (" without VNNI" if int8.lacks_vnni(device) else ""))
        return ", ".join(sorted(set(kinds)))

    def _may_try_int8(self, state: RunState) -> bool:
        """It is known to cost no loss only in the plain pretraining of a stock, dense model."""
        spec, shape = self._spec, self._spec.config.shape
        is_pretraining = (
            type(self._objective) is NextToken and spec.data.main_kind == "text" and not spec.start.base_digest
        )
        suits = not shape.experts and not shape.code and shape.hidden_size >= MIN_WIDTH_TO_TRY_INT8
        began_without = state.step and not state.int8_on and "matmul" not in self._call.given
        is_exact = asks_for_fp32(spec.config.settings.precision, spec.config.file)
        return is_pretraining and suits and not is_exact and not began_without

    def _timed_compression(self, preflight: Preflight, model: Transformer, resumed: Checkpoint | None) -> Choice:
        cluster = self._cluster

        def measure() -> tuple[Load, Link]:
            seconds, passes = preflight.step_seconds(model), self.memory.size.accumulation_steps
            load = Load(model.shape, model.lora, len(cluster.routes.nodes), seconds, passes, cluster.device.type)
            return load, Link(*link_speed.measure(cluster))

        return timed_choice(resumed.state.compression if resumed else None, list(map(len, cluster.nodes)), measure)

    def _styles(self) -> list[Style]:
        """Returns the styles of the run's micro-batches. The one that needs the most memory comes first."""
        recipe, shares = self._spec.config.recipe, self._spec.shares_prompts
        return [Style(span, recipe.dropout, shares) for span in dict.fromkeys([0, recipe.fragment_length])]

    def _saver(self, engine: Engine, compression: Choice, int8_on: dict[str, bool]) -> Saver:
        spec = self._spec
        return Saver(
            self._checkpoints,
            save_every=spec.config.settings.save_every,
            engine=engine,
            cluster=self._cluster,
            logger=self.logger,
            sampler=spec.sampler,
            first_weights=spec.first_weights,
            model_files=ModelFiles(spec, self._call.out, self._call.address),
            keep_every=spec.config.settings.keep_every,
            compression=compression,
            int8_on=int8_on,
        )

    def _evaluator(self, engine: Engine, objective: Objective) -> Evaluator:
        spec = self._spec
        return Evaluator(
            data=spec.data,
            objective=objective,
            tokenizer=spec.start.tokenizer,
            model_copy=engine.model_copy,
            config=spec.config,
            schedule=spec.job.schedule,
            memory=self.memory,
            cluster=self._cluster,
            stop=self._stop,
            warn=self._console.warn,
        )

    def _show(self, overview: Overview, resumed: Checkpoint | None) -> None:
        lines = overview.summary()
        if self._call.address:
            lines["bucket"] = f"{self._call.address}, uploaded in the background from {self._call.out}"
        for topic, line in lines.items():
            self._console.say(f"{topic:<7} " + line.replace("\n", "\n" + " " * 8))
        for note in self._spec.data.notes:
            self.logger.announce("note", f"note: {note}")
        for warning in overview.warnings():
            self._console.warn(warning)
        if resumed:
            self.logger.announce("resume", f"resuming from step {resumed.state.step}")
            if not self._spec.config.has_rows_of(resumed.state.config):
                self._console.warn(
                    "an earlier release began this run, and this one reads or orders its data otherwise. The run goes "
                    "on from as far into the data, so in this epoch some examples may come twice, and others never."
                )
            if changes := resumed.state.describe_changes(self._spec.config):
                self.logger.announce("change", f"changed since the checkpoint: {'; '.join(changes)}")
