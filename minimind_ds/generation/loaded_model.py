"""A saved model with its tokenizer, ready to continue a text or to chat."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch

from minimind_ds.config.replies import Sampling
from minimind_ds.config.settings import PrecisionFlag
from minimind_ds.data.read.documents import Message
from minimind_ds.data.tokenize.chat import ChatFormat
from minimind_ds.data.tokenize.tokenizer import Tokenizer
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.generation.cache import require_cache_serves
from minimind_ds.generation.decoding import Decoder
from minimind_ds.model import attention, code
from minimind_ds.model.folder import SavedModel, open_model
from minimind_ds.model.transformer import ComputePath, Transformer
from minimind_ds.runtime import device as devices
from minimind_ds.zero.precision import choose


def tokenizer_of(model: SavedModel, given: str | None) -> Tokenizer:
    """The model's own tokenizer, or `given` if it has none. A mismatch is refused."""
    folder = model.tokenizer_folder
    if not folder and not given:
        raise InputError(f"{model.path} comes with no tokenizer. Pass the one it was trained with as --tokenizer.")
    tokenizer = load_tokenizer(given or str(folder))
    if folder and given and (own := load_tokenizer(folder).fingerprint) != tokenizer.fingerprint:
        raise InputError(
            f"{model.path} was trained with tokenizer {own}, but {given} is {tokenizer.fingerprint}. A model knows "
            "only its own tokens, so leave --tokenizer out. To use the other one, train a model without --init-from."
        )
    if tokenizer.size > model.shape.vocab_size:
        raise InputError(f"the tokenizer has {tokenizer.size} tokens, but {model.path} has {model.shape.vocab_size}")
    return tokenizer


def open_with_tokenizer(name: str, tokenizer: str | None, warn: Callable[[str], None]) -> tuple[SavedModel, Tokenizer]:
    """This is for a command that puts a model to use."""
    model = open_model(name)
    if model.caveat:
        warn(model.caveat)
    return model, tokenizer_of(model, tokenizer)


def may_chat(model: SavedModel, tokenizer: Tokenizer) -> bool:
    """Whether the model is meant to be used through a chat template."""
    return model.may_chat(has_template=tokenizer.own_chat_template is not None)


class LoadedModel:
    """A model on the first GPU, or on the CPU. Its weights are in fp32, and it writes in `precision`."""

    def __init__(
        self,
        name: str,
        tokenizer: str | None = None,
        warn: Callable[[str], None] = lambda text: None,
        thinking: bool | None = None,
        device: torch.device | None = None,
        precision: PrecisionFlag | None = None,
        model_code: Sequence[str] = (),
    ) -> None:
        code.allow(model_code)
        self._warn = warn
        self._thinking = thinking
        self.was_cut = False  # whether --max-new-tokens ended the latest text
        self.saved, self.tokenizer = open_with_tokenizer(name, tokenizer, warn)
        self.model = Transformer(self.saved.shape, self.saved.weights(), device or devices.pick())
        on_cpu = self.model.device.type == "cpu"
        self.model.use(ComputePath(attention.by_document if on_cpu else attention.plain, chunked_head=True))
        wanted = precision or ("fp32" if on_cpu else "auto")
        self.precision, notice = choose(wanted, None, devices.native_formats(self.model.device), can_emulate=on_cpu)
        if notice:
            warn(notice)

    @cached_property
    def chat(self) -> ChatFormat:
        chat = ChatFormat(self.tokenizer, self._thinking)
        if chat.warning:
            self._warn(chat.warning)
        return chat

    def decoder(self, sampling: Sampling, stop_ids: list[int]) -> Decoder:
        require_cache_serves(self.saved.shape)
        return Decoder(self.model, sampling, stop_ids, self.tokenizer.size, self.precision, self._warn)

    def continue_text(self, prompt: str, sampling: Sampling, seed: int | None = None) -> Iterator[str]:
        """What follows `prompt`, as it is generated."""
        tokens = [self.tokenizer.bos_id, *self.tokenizer.encode(prompt)]
        return self._stream(tokens, seed, sampling, self.tokenizer.stop_ids)

    def reply(self, messages: list[Message], sampling: Sampling, seed: int | None = None) -> Iterator[str]:
        """The oldest exchanges are forgotten when the conversation outgrows the rows that the model was trained on."""
        limit = self.saved.context_length
        system = [message for message in messages if message["role"] == "system"]
        turns = [message for message in messages if message["role"] != "system"]
        while len(tokens := self.chat.prompt_ids(system + turns)) > limit * 3 // 4 and len(turns) > 2:
            turns = turns[2:]
        return itertools.chain([self.chat.opened_thought], self._stream(tokens, seed, sampling, self.chat.stop_ids))

    def _stream(self, prompt: list[int], seed: int | None, sampling: Sampling, stop_ids: list[int]) -> Iterator[str]:
        if len(prompt) + sampling.max_new_tokens > self.saved.shape.max_positions:
            raise InputError(
                f"{len(prompt):,} tokens of prompt and --max-new-tokens {sampling.max_new_tokens:,} are over "
                f"the model's {self.saved.shape.max_positions:,} positions"
            )
        return self.tokenizer.decode_stream(self._tokens(prompt, seed, sampling, stop_ids))

    def _tokens(self, prompt: list[int], seed: int | None, sampling: Sampling, stop_ids: list[int]) -> Iterator[int]:
        """It warns once the text has really grown past the trained length."""
        warning, positions, self.was_cut = None, 0, False
        tokens = self.decoder(sampling, stop_ids).continuation(prompt, seed)
        for positions, token in enumerate(tokens, len(prompt)):
            if not warning and (warning := self.saved.length_warning(positions)):
                self._warn(warning)
            yield token
        if positions - len(prompt) + 1 >= sampling.max_new_tokens:
            self.was_cut = True
