"""Fine-tuning with replay: on some everyday conversations, the model is held to what it predicted before.

A few records show a model one corner of what it may be asked, and it would apply their lesson everywhere. A pull on
the records themselves cannot stop that, since they never show the rest. A language model wrote those of replay.json.
Their replies are only the contexts in which the two models are compared, so their wording and facts are not taught.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.read.documents import Conversation
from minimind_ds.data.sample.collate import MicroBatch
from minimind_ds.data.sample.examples import Examples, Segment
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.data.sample.sampler import Step
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.model.transformer import Transformer
from minimind_ds.objectives.log_probabilities import kl_divergence, states_at_targets
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import LOSS, Policy, RunContext
from minimind_ds.objectives.replies import step_of_replies

REPLAYED_A_STEP = 4
KL = "replay_kl"


def _everyday_conversations(chat: ChatFormat) -> list[Segment]:
    conversations = [
        Conversation([{"role": "user", "content": question}, {"role": "assistant", "content": reply}])
        for question, reply in json.loads(Path(__file__).with_suffix(".json").read_bytes())
    ]
    encoded = chat.encode(list(map(chat.render, conversations)))
    return [Segment(ids[:-1].astype(np.int64), np.where(is_reply, ids, IGNORE)[1:]) for ids, is_reply in encoded]


@dataclass
class Replay(NextToken):
    """The cross-entropy of a step's records, plus KL(the first model || the model) on the replayed conversations.

    Those count as `replay_weight` times as many conversations as the records.
    """

    replay_weight: float

    name = "next token with replay"
    data_kinds = ("chat",)
    loss_by_token = True
    repacks_steps = True
    charts = {KL: "KL divergence from the first model, on replayed conversations"}

    @property
    def has_reference(self) -> bool:
        return True

    def describe(self) -> str:
        return f", with replay of weight {self.replay_weight:g}"

    def begin(self, run: RunContext) -> None:
        super().begin(run)
        self._everyday = _everyday_conversations(ChatFormat(run.tokenizer))
        self._shares_prompts, self._warn_once = run.shares_prompts, functools.cache(run.warn)

    def prepare(self, step: Step, policy: Policy) -> Step:
        records = [step.readable.read(piece) for piece in each_piece(step.pieces)]
        numbers = step.steps_done * REPLAYED_A_STEP + np.arange(REPLAYED_A_STEP)
        due = [self._everyday[number] for number in numbers % len(self._everyday)]
        fitting = (one for one in due if len(one.inputs) <= step.examples.max_seq_len)
        replayed = [one._replace(weight=0.0, replay_weight=len(records) / REPLAYED_A_STEP) for one in fitting]
        if len(replayed) < len(due):
            longest = max(len(one.inputs) for one in self._everyday)
            self._warn_once(f"replay leaves out what does not fit a row; --max-seq-len {longest} would fit all")
        both = step_of_replies(step, [*records, *filter(None, [replayed])], self._shares_prompts)
        return replace(both, style=both.style._replace(dropout=step.style.dropout))

    def sums(self, model: Transformer, batch: MicroBatch) -> dict[str, Tensor]:
        assert self.frozen
        first, first_states = self.frozen.at_targets(model, batch)

        def both_terms(logits: Tensor, targets: Tensor, states_then: Tensor) -> Tensor:
            with torch.no_grad():
                # Under LoRA this is the head that is calling. ZeRO-3's hooks must not gather it again for each chunk.
                then = first.lm_head.forward(states_then).log_softmax(-1)
            now = logits.log_softmax(-1)
            kl = kl_divergence(then, now, targets)
            return torch.stack([F.nll_loss(now, targets, ignore_index=IGNORE, reduction="none"), kl], dim=1)

        states = states_at_targets(model, batch)
        terms = model.lm_head(states, batch.targets, both_terms, first_states)
        cross_entropy, kl = map(batch.sum_by_segment, terms.unbind(1))
        return {LOSS: (cross_entropy * batch.segment_weights).sum(), KL: (kl * batch.replay_weights).sum()}

    def total_loss(self, sums: dict[str, Tensor]) -> Tensor:
        return super().total_loss(sums) + self.replay_weight * sums[KL]

    def validation_metrics(self, means: dict[str, float], examples: Examples) -> dict[str, float]:
        return super().validation_metrics({name: mean for name, mean in means.items() if name != KL}, examples)
