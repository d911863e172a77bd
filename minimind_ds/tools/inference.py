"""A saved model in use: evaluating it, continuing a text, chatting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from minimind_ds.config.recipe import DEFAULT_MAX_SEQ_LEN
from minimind_ds.data.cache import Cache
from minimind_ds.data.chat import ChatFormat
from minimind_ds.data.documents import Documents
from minimind_ds.data.records import Message
from minimind_ds.errors import InputError
from minimind_ds.model.folder import open_model
from minimind_ds.model.generation import Sampling, generate
from minimind_ds.model.transformer import ComputePath, Transformer
from minimind_ds.train import device as devices
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.evaluation import evaluate
from minimind_ds.train.inputs import tokenizer_of

EVALUATION_POSITIONS = 2048
UNFINISHED_CHARACTER = "\ufffd"


class LoadedModel:
    def __init__(self, name: str, tokenizer: str | None = None) -> None:
        self.saved = open_model(name)
        self.tokenizer = tokenizer_of(self.saved, tokenizer)
        self.device = devices.pick()
        self.model = Transformer(self.saved.shape, self.saved.weights(), self.device)
        self.model.use(ComputePath(chunked_head=True))

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def evaluate(self, data: Sequence[str], cache: Cache, max_seq_len: int | None) -> dict[str, float]:
        """In fp32, so that the figures are the model's and not the device's."""
        store = cache.store_for(data, self.tokenizer)
        length = max_seq_len or self.saved.trained.get("max_seq_len", DEFAULT_MAX_SEQ_LEN[store.kind])
        documents = Documents(store, length)
        documents.require_targets("--data")
        for message in filter(None, [*store.manifest["notes"], documents.truncation_note()]):
            cache.say(f"warning: {message}")
        rows = max(1, EVALUATION_POSITIONS // length)
        return evaluate(self.model, documents, self.tokenizer, Cluster(device=self.device), rows, "fp32") or {}

    def continue_text(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        return self._stream([self.tokenizer.bos_id, *self.tokenizer.encode(prompt)], sampling, self.tokenizer.stop_ids)

    def reply(self, messages: list[Message], sampling: Sampling) -> Iterator[str]:
        """The oldest exchanges are forgotten when the conversation outgrows the rows that the model was trained on."""
        limit = self.saved.trained.get("max_seq_len", self.saved.shape.max_positions)
        system = [message for message in messages if message["role"] == "system"]
        turns = [message for message in messages if message["role"] != "system"]
        while len(prompt := self.chat.prompt_ids(system + turns)) > limit * 3 // 4 and len(turns) > 2:
            turns = turns[2:]
        return self._stream(prompt, sampling, self.chat.stop_ids)

    def _stream(self, prompt: list[int], sampling: Sampling, stop_ids: list[int]) -> Iterator[str]:
        """Text as it is generated. A character whose bytes are several tokens is held back until it is whole."""
        if len(prompt) + sampling.max_new_tokens > self.saved.shape.max_positions:
            raise InputError(
                f"{len(prompt):,} tokens of prompt and --max-new-tokens {sampling.max_new_tokens:,} are over "
                f"the model's {self.saved.shape.max_positions:,} positions"
            )
        # A token of context keeps the decoder from dropping a leading space.
        anchor = self.tokenizer.encode(".")
        shown, pending, text = len(self.tokenizer.decode(anchor)), [], ""
        for token in generate(self.model, prompt, sampling, stop_ids, self.tokenizer.size):
            pending.append(token)
            text = self.tokenizer.decode(anchor + pending)[shown:]
            if not text.endswith(UNFINISHED_CHARACTER) or len(pending) >= 4:
                yield text
                pending, text = [], ""
        if text:
            yield text
