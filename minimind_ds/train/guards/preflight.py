"""Before step 1: compile, check the fast path against the plain one, and find a micro-batch that fits.

The check compares the loss and every tensor's gradient with those of the plain path on the CPU in fp32.
All of it runs before `deepspeed.initialize`, where a failure on one rank leaves no collective half done.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from minimind_ds.config.lora import Lora
from minimind_ds.config.precision import Precision, has_fp32_weights, number_format
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.examples import USUAL, Segment, Style
from minimind_ds.errors import RunError, first_line
from minimind_ds.generation.agreement import decoding_disagreement
from minimind_ds.model import adapters, attention, int8
from minimind_ds.model.layers import EMBEDDING, INIT_STD, Weights, saved_tensors
from minimind_ds.model.shape import ModelShape
from minimind_ds.model.transformer import ComputePath, Transformer, initial_adapters, initial_weights
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.objective import Objective
from minimind_ds.recipe.optimizers import OPTIMIZERS
from minimind_ds.runs.memory_estimate import MemoryEstimate
from minimind_ds.runtime import device as devices
from minimind_ds.runtime.cluster import Cluster
from minimind_ds.runtime.signals import StopRequest
from minimind_ds.train.engine import muon
from minimind_ds.train.memory import NOTHING_LEFT, MemoryGuard

SMALL_BATCH_TOKENS = 512
# On 30 layers, rounding alone gives 5e-6, 0.009 and 0.08. Attention that leaks between documents gives over 0.8.
TOLERANCE = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.25}
INT8_TOLERANCE = TOLERANCE["bf16"]
TIMED_PASSES, TIMED_TURNS = 2, 2
MIN_INT8_GAIN = 0.05  # of a pass. Less could be the noise of the timing
LOSS_SCALE = 4096.0  # keeps fp16's small gradients from vanishing


def trial_weights(shape: ModelShape, lora: Lora | None) -> Weights:
    """Random ones. Adapters are random too, since the zeros that they start from would hide half of their gradient."""
    weights, generator = initial_weights(shape, seed=0), torch.Generator().manual_seed(0)
    for name, adapter in (initial_adapters(shape, lora, seed=0) if lora else {}).items():
        weights[name] = torch.randn(adapter.shape, generator=generator) * INIT_STD
    for name, tensor in weights.items():
        if name.endswith(".bias") or not tensor.any():
            tensor.normal_(std=INIT_STD, generator=generator)
    if shape.experts:
        _fix_routing(weights, shape.experts.count)
    return weights


def _fix_routing(weights: Weights, experts: int) -> None:
    """Let a token's id alone choose its experts. Else rounding would flip near ties, and pass for a wrong kernel.

    The first hidden units rank the experts. The routers read only those, and no layer writes to them.
    """
    ids = torch.arange(len(weights[EMBEDDING]))[:, None]
    weights[EMBEDDING][:, :experts] = (ids + torch.arange(experts)) % experts * (2 * INIT_STD / experts)
    for name, tensor in weights.items():
        if name.endswith("mlp.gate.weight"):
            tensor.copy_(torch.eye(*tensor.shape))
        elif name.endswith(("o_proj.weight", "down_proj.weight", f"o_proj.{adapters.B}")):
            tensor[:experts] = 0


class PathCheck:
    """Four random segments, and what the plain path makes of them.

    The fast path gets them repeated to fill a whole micro-batch. So the check runs the very kernels that will train,
    and doubles as the trial of memory.
    """

    def __init__(
        self,
        plain_model: Transformer,
        objective: Objective,
        row_length: int,
        precision: Precision,
        style: Style = USUAL,
    ) -> None:
        """`plain_model` is on the CPU, in fp32."""
        self._tolerance = TOLERANCE[number_format(precision)]
        self._objective = objective
        self._row_length = row_length
        self._precision = precision
        self._style = style
        self._tokens = style.span or min(row_length, SMALL_BATCH_TOKENS)
        lengths = [1, self._tokens * 2 // 5, max(1, self._tokens // 11)]
        lengths.append(self._tokens - sum(lengths))
        chance = np.random.default_rng(0)
        texts = [Segment(*chance.integers(plain_model.shape.vocab_size, size=(2, n))) for n in lengths]
        self._pieces = [[text] for text in texts]
        if style.shares_prompts:  # the third goes on from the first half of the second
            self._pieces[1:3] = [[texts[1], texts[2]._replace(shared=lengths[1] // 2)]]
        self._wanted = self._results(plain_model, 1, self._tokens, "fp32")

    def disagreement(self, model: Transformer, rows: int) -> str | None:
        """In words, if `model` is wrong on micro-batches of `rows`."""
        shapes = [(rows, self._row_length)]
        if model.path.compiled and not model.path.fixed_shape:
            # A single row is compiled apart from several, which should not happen unchecked in mid-run.
            if rows > 1:
                shapes.append((1, self._row_length))
            elif self._row_length >= 2 * self._tokens:
                shapes.append((2, self._row_length // 2))
        tolerance = INT8_TOLERANCE if model.path.int8 else self._tolerance
        for height, length in shapes:
            error = self.error(model, height, length)
            if not error < tolerance:  # so that NaN fails too
                return f"failed the check against the plain path on the CPU (relative error {error:.2g})"
        return None

    def error(self, model: Transformer, rows: int, length: int | None = None) -> float:
        """The largest relative error of `model` on a micro-batch of `rows`. It leaves no gradient behind."""
        got = self._results(model, rows, length or self._row_length, self._precision)
        errors = []
        for ours, wanted in zip(got, self._wanted, strict=True):
            wanted = wanted.to(model.device)
            errors.append((ours - wanted).norm() / wanted.norm().clamp_min(1e-30))
        return float(torch.stack(errors).max())

    def seconds(self, model: Transformer, rows: int) -> float:
        """What a forward and a backward pass of that many rows take."""
        began = time.perf_counter()
        self._results(model, rows, self._row_length, self._precision)[-1].sum().item()  # it waits for a GPU
        return time.perf_counter() - began

    def _results(self, model: Transformer, rows: int, length: int, precision: Precision) -> list[Tensor]:
        """The loss a token and its gradients, all times LOSS_SCALE."""
        repeats = length // self._tokens
        # Another order in each row, so that a mix-up of rows shows.
        turns = [row % len(self._pieces) for row in range(rows)]
        lines = [list(chain(*self._pieces[turn:], *self._pieces[:turn])) * repeats for turn in turns]
        batch = batch_of(lines, rows, length, self._style).to(model.device)
        try:
            # As in the engine, 16-bit weights run without autocast.
            with devices.autocast(model.device, precision if precision == "bf16" else "fp32"):
                loss = self._objective.trial_loss(model, batch) * (LOSS_SCALE / (rows * repeats * self._tokens))
            loss.backward()
            tensors = [saved for saved in saved_tensors(model) if saved.trainable]
            # A user's scalar or bias may have a gradient that all but cancels, so those are judged together.
            together = [saved for saved in tensors if model.shape.code and saved.role == "norms"]
            joined = [torch.cat([saved.gradient().flatten() for saved in together])] if together else []
            return [loss.detach(), *joined, *(saved.gradient() for saved in tensors if saved not in together)]
        finally:
            model.zero_grad()


def paths_to_try(
    wanted: ComputePath, device: torch.device, precision: Precision, head_dim: int, length: int
) -> list[ComputePath]:
    """Returns variants of the `wanted` path, from the one with the fastest kernels to the plain one."""
    kernel = attention.fastest(device, devices.DTYPES[precision], wanted.compiled, head_dim, length)
    fastest = replace(wanted, kernel=kernel, chunked_head=True)
    paths = [
        fastest,
        replace(fastest, int8=False),
        fastest.uncompiled(),
        replace(fastest.uncompiled(), kernel=attention.plain),
        ComputePath(fixed_shape=wanted.fixed_shape, overlaps=wanted.overlaps),
    ]
    return list(dict.fromkeys(paths))


@dataclass(frozen=True)
class Preflight:
    """The trials before step 1. They leave `memory` with a setting that fits every rank."""

    memory_estimate: MemoryEstimate
    objective: Objective
    memory: MemoryGuard
    cluster: Cluster
    say: Callable[[str], None]
    warn: Callable[[str], None]
    stop: StopRequest
    _checks: list[PathCheck] = field(default_factory=list)

    def ready_model(self, paths: list[ComputePath], styles: Sequence[Style] = (USUAL,)) -> Transformer:
        """The model on the first of `paths` that passes in all `styles`. The run's own weights are yet to be loaded."""
        shape, precision = self.memory_estimate.shape, self.memory_estimate.precision
        available = devices.total_memory(self.cluster.device, self.cluster.local_size)
        self.cluster.run_on_all(lambda: self.memory_estimate.require_room(available))
        model = Transformer(shape, trial_weights(shape, self.memory_estimate.lora), lora=self.memory_estimate.lora)
        checks = [
            PathCheck(model, self.objective, self.memory_estimate.max_seq_len, precision, style) for style in styles
        ]
        self._checks[:] = checks
        model.to(self.cluster.device, torch.float32 if has_fp32_weights(precision) else devices.DTYPES[precision])
        if isinstance(frozen := self.objective.frozen, SeparateModel):
            frozen.model.to(self.cluster.device)  # now, so that the memory in use before the first trial includes it
        if paths[0].compiled:
            self.say("compiling the model (--no-compile skips this)")
        self.cluster.run_on_all(lambda: self._choose_path(model, checks, paths))
        if self.objective.reply_budget:
            self.cluster.run_on_all(lambda: self._check_decoding(model))
        rows = min(self.cluster.gather(self.memory.size.micro_batch_size))
        checkpointing = any(self.cluster.gather(self.memory.checkpointing))
        self.memory.adopt(rows, checkpointing, "another rank has less memory")
        return model

    def step_seconds(self, model: Transformer) -> float:
        """How long the slowest rank computes in a step, for the model that `ready_model` gave."""
        size = self.memory.size
        one_pass = min(self._checks[-1].seconds(model, size.micro_batch_size) for _ in range(TIMED_PASSES))
        return max(self.cluster.gather(one_pass)) * size.accumulation_steps

    def take_int8_if_faster(self, model: Transformer) -> None:
        """For --matmul auto. All ranks take it, or none."""
        plain, cluster = model.path, self.cluster
        dtype = devices.DTYPES[self.memory_estimate.precision]
        if not all(cluster.gather(plain.compiled and int8.is_faster_than(dtype, cluster.device))):
            return
        self.say("timing int8 matmuls (--matmul plain skips this)")
        rounded = replace(plain, int8=True)
        model.use(rounded)
        rows = self.memory.size.micro_batch_size
        try:
            is_sound = not any(check.disagreement(model, rows) for check in self._checks)
        except Exception:  # whatever stops them, the plain ones work
            is_sound = False
        model.use(rounded if all(cluster.gather(is_sound)) and self._is_faster(model, rounded, plain) else plain)

    def _is_faster(self, model: Transformer, path: ComputePath, than: ComputePath) -> bool:
        """They take turns, so that a busy moment of a shared machine does not decide for the whole run."""

        def seconds(by: ComputePath) -> float:
            model.use(by)
            return self.step_seconds(model)

        own, others = zip(*[(seconds(path), seconds(than)) for _ in range(TIMED_TURNS)], strict=True)
        return bool(min(own) < min(others) * (1 - MIN_INT8_GAIN))

    def muon_dtype(self) -> torch.dtype:
        """The type for Muon's matmuls: the run's own, if it passes the check."""
        precision, device = self.memory_estimate.precision, self.cluster.device
        is_slow = precision == "fp16" and device.type == "cpu"
        if not OPTIMIZERS[self.memory_estimate.optimizer].orthogonalises or precision == "fp32" or is_slow:
            return torch.float32
        error = muon.relative_error(device, devices.DTYPES[precision])
        if error < muon.MAX_RELATIVE_ERROR:
            return devices.DTYPES[precision]
        self.warn(f"Muon's update in {precision} failed its check (relative error {error:.2g}); using fp32")
        return torch.float32

    def _check_decoding(self, model: Transformer) -> None:
        if problem := decoding_disagreement(model, self.memory_estimate.precision):
            raise RunError(
                f"on this device, the log-probabilities of sampling and of training {problem}, so the run would not "
                "train on what it samples. Try --precision fp32, and `minimind-ds doctor`."
            )

    def _choose_path(self, model: Transformer, checks: list[PathCheck], paths: list[ComputePath]) -> None:
        for path, fallback in zip(paths, [*paths[1:], None], strict=True):
            model.use(path)
            problem = next(filter(None, (self._fit(model, check) for check in checks)), None)
            if problem is None:
                return
            if fallback is None:
                raise RunError(f"even the plain path {problem}. `minimind-ds doctor` may name the cause.")
            if path.int8:
                warning = f"the int8 matmuls {problem}; using plain ones"
            elif path.compiled:
                warning = f"torch.compile {problem}; going on uncompiled. `minimind-ds doctor` may have the fix."
            elif path.kernel is not fallback.kernel:
                warning = f"the {path.kernel.__name__} attention kernel {problem}; using the plain kernel"
            else:
                warning = f"the chunked loss {problem}; computing all logits at once"
            self.warn(warning)

    def _fit(self, model: Transformer, check: PathCheck) -> str | None:
        """Shrink the micro-batch until it fits. Returns what is wrong with the model's path, if anything."""
        memory, device = self.memory, self.cluster.device
        engine_bytes = self._bytes_that_the_engine_adds()
        while True:
            self.stop.raise_if_requested()
            rows = memory.size.micro_batch_size
            model.gradient_checkpointing = memory.checkpointing
            # A trial that is hopeless by arithmetic is not made: on a CPU it could get the process killed.
            activations = self.memory_estimate.activation_bytes(rows, memory.checkpointing, device.type)
            if memory.shrink_if_over_limit(devices.release_memory(device) + activations + engine_bytes):
                continue
            try:
                problem = check.disagreement(model, rows)
            except Exception as error:  # whatever stops a fast path, a plainer one may work
                if not devices.is_out_of_memory(error):
                    return f"failed ({first_line(error)})"
                if not memory.shrink("out of memory"):
                    raise RunError(f"out of memory with one row and gradient checkpointing. {NOTHING_LEFT}") from None
            else:
                if problem or not memory.shrink_if_over_limit(devices.take_peak_memory(device) + engine_bytes):
                    return problem
            gc.collect()  # a traceback keeps the failed trial's activations

    def _bytes_that_the_engine_adds(self) -> int:
        """To a trial's memory, which has the weights and one gradient already."""
        memory_estimate = self.memory_estimate
        in_trial = memory_estimate.weight_bytes + memory_estimate.gradient_bytes + memory_estimate.frozen_bytes
        added = max(0, sum(memory_estimate.state_bytes().values()) - in_trial)
        if self.cluster.device.type == "cpu":
            added -= 4 * memory_estimate.trainable  # the check's own gradient is gone by then
        return added
