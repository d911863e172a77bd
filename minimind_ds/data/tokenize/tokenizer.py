"""One tokenizer type for every source. It runs on `tokenizers`, so its ids are the ones transformers gives."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from minimind_ds.data.tokenize import sentencepiece_model
from minimind_ds.data.tokenize.thoughts import with_thinking_switch
from minimind_ds.files import json_digest, write_json

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# Encoding takes some hundred bytes a character, so longer texts go in parts.
PART_CHARACTERS = 100_000
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer.json, with its BOS and EOS tokens and its chat template."""

    definition: str  # the text of tokenizer.json
    bos: str
    eos: str
    own_chat_template: str | None = None
    sentencepiece: bytes | None = None  # the .model file, where it came from one
    # A tokenizer that declares no BOS, as Qwen's, has this token between documents. `bos` then only names it in hashes.
    separator: str | None = None
    adds_bos: bool = False  # whether transformers puts BOS before a text

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def with_specials(self) -> tokenizers.Tokenizer:
        """Reads `<|im_end|>` in its input as the special token. Only for text that a template wrote."""
        engine = tokenizers.Tokenizer.from_str(self.definition)
        engine.no_truncation()
        engine.no_padding()
        return engine

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self.with_specials.to_str())
        engine.encode_special_tokens = True
        return engine

    @cached_property
    def spec(self) -> dict[str, Any]:
        """tokenizer.json, parsed."""
        optional: dict[str, Any] = {"added_tokens": [], "normalizer": None, "pre_tokenizer": None, "decoder": None}
        return {**optional, **json.loads(self.definition)}

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Each token and its id."""
        return dict(self.with_specials.get_vocab())

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self.vocabulary.values()) + 1

    @cached_property
    def specials(self) -> dict[str, int]:
        """The special tokens and their ids."""
        return {token["content"]: token["id"] for token in self.spec["added_tokens"] if token["special"]}

    @property
    def bos_id(self) -> int:
        """What comes before a text."""
        return self.vocabulary[self.separator or self.bos]

    @property
    def eos_id(self) -> int:
        return self.vocabulary[self.eos]

    @property
    def text_end_id(self) -> int:
        """What follows a text. A chat model's EOS may end only turns."""
        return self.vocabulary[self.separator or self.eos]

    @cached_property
    def unknown_id(self) -> int:
        """The token for text that cannot be spelt; -1 if there is none, or if it also has another use."""
        model = self.spec["model"]
        found = model["unk_id"] if model.get("unk_id") is not None else self.vocabulary.get(model.get("unk_token"), -1)
        return -1 if found in (self.bos_id, self.eos_id) else int(found)

    @property
    def drops_unknown_text(self) -> bool:
        """A BPE with neither an unknown token nor bytes leaves out the characters that it does not know."""
        model = self.spec["model"]
        has_bytes = self.is_byte_level or model.get("byte_fallback")
        return model.get("type") == "BPE" and not has_bytes and not model.get("unk_token")

    @property
    def turn_markers(self) -> tuple[str, str]:
        """What opens and closes a turn in our own chat template."""
        return (TURN_START, TURN_END) if {TURN_START, TURN_END} <= self.specials.keys() else (self.bos, self.eos)

    @cached_property
    def chat_template(self) -> str:
        """Returns the tokenizer's own template, or else ChatML."""
        return self.own_chat_template or self.chatml()

    def chatml(self, thinks_by_default: bool | None = None) -> str:
        """Our own chat template. Unless the argument is None, it has a switch for thoughts, with that default."""
        template = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")
        if thinks_by_default is not None:
            template = with_thinking_switch(template, thinks_by_default)
        return template.replace(TURN_START, self.turn_markers[0]).replace(TURN_END, self.turn_markers[1])

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text."""
        return sorted({self.eos_id, self.text_end_id, self.vocabulary[self.turn_markers[1]]})

    @property
    def is_byte_level(self) -> bool:
        """Whether tokens spell bytes, as GPT-2's do."""
        return '"ByteLevel"' in json.dumps(self.spec["decoder"])

    @property
    def splits_as_qwen2(self) -> bool:
        """Whether it cuts text into words by Qwen2's pattern."""
        steps = (self.spec["pre_tokenizer"] or {}).get("pretokenizers", [])
        kinds = [step.get("type") for step in steps]
        return kinds == ["Split", "ByteLevel"] and r"?\p{L}+|\p{N}| ?" in steps[0]["pattern"].get("Regex", "")

    @cached_property
    def fingerprint(self) -> str:
        """Covers what decides the ids, as the file states it, so that no library upgrade changes it."""
        model = self.spec["model"]
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
        steps = [self.spec["normalizer"], self.spec["pre_tokenizer"]]
        return json_digest([self.vocabulary, merges, steps, self.specials, self.bos, self.eos])[:16]

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of text each token stands for."""
        lengths = np.zeros(self.size, np.int64)
        is_byte_level = self.is_byte_level
        for token, index in self.vocabulary.items():
            if is_byte_level:
                lengths[index] = len(token)
            else:
                lengths[index] = 1 if BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
        for added in self.spec["added_tokens"]:
            lengths[added["id"]] = 0 if added["special"] else len(added["content"].encode())
        return lengths

    def encode(self, text: str) -> list[int]:
        """Text stays text: no spelling of a special token yields its id."""
        return list(self._literal.encode(text, add_special_tokens=False).ids)

    def encode_documents(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        """BOS, text, EOS for each text, on all cores."""
        documents: list[list[Any]] = [[[self.bos_id]] for _ in texts]
        parts = [(document, part) for document, text in zip(documents, texts, strict=True) for part in in_parts(text)]
        group_size = max(1, len(parts) * 8 * PART_CHARACTERS // max(1, sum(map(len, texts))))
        for start in range(0, len(parts), group_size):
            group = parts[start : start + group_size]
            encodings = self._literal.encode_batch_fast([part for _, part in group], add_special_tokens=False)
            for (document, _), encoding in zip(group, encodings, strict=True):
                document.append(np.array(encoding.ids, np.int32))
        return [np.concatenate([*document, [self.text_end_id]], dtype=np.int32) for document in documents]

    def decode(self, ids: Sequence[int]) -> str:
        """The text, special tokens included."""
        return str(self.with_specials.decode(list(ids), skip_special_tokens=False))

    def is_part_of_a_character(self, token: int) -> bool:
        """Whether the token has bytes that make a character only with those of its neighbours."""
        return "\ufffd" in self.decode([token])

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Text as its tokens arrive. A character of several tokens is held back until it is whole."""

        def new_stream() -> DecodeStream:
            stream = DecodeStream(skip_special_tokens=False)
            for token in self.encode("."):  # some context, or the decoder may drop a leading space
                stream.step(self.with_specials, token)
            return stream

        stream = new_stream()
        for token in ids:
            try:
                text = stream.step(self.with_specials, token)
            except Exception:  # tokenizers raises nothing narrower, when a stray byte follows a whole character
                stream = new_stream()
                text = "\ufffd" + (stream.step(self.with_specials, token) or "")
            if text:
                yield text

    def save(self, folder: Path, with_sentencepiece: bool = False, with_template: bool = True) -> None:
        """Write the files that transformers loads."""
        (folder / "tokenizer.json").write_text(self.definition, encoding="utf-8")
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": None if self.separator else self.bos,
            "eos_token": self.eos,
            "pad_token": "<|endoftext|>" if "<|endoftext|>" in self.specials else self.eos,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "chat_template": self.chat_template,
        }
        if self.adds_bos:
            config["add_bos_token"] = True
        if not with_template:
            del config["chat_template"]
        write_json(folder / "tokenizer_config.json", config)
        if with_sentencepiece and self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(self.sentencepiece)


def in_parts(text: str, keep_whole: re.Pattern[str] | None = None) -> Iterator[str]:
    """Cut at line ends where there are any, else at spaces, and never inside a match of `keep_whole`."""
    start = 0
    while len(text) - start > PART_CHARACTERS:
        end = start + PART_CHARACTERS
        end = text.rfind("\n", start, end) + 1 or text.rfind(" ", start + 1, end)
        end = end if end > start else start + PART_CHARACTERS
        for found in keep_whole.finditer(text, max(start, end - 100), end + 100) if keep_whole else ():
            if found.start() < end < found.end():
                end = found.end()
        yield text[start:end]
        start = end
    yield text[start:]


def from_sentencepiece(model: bytes, origin: str) -> Tokenizer:
    """Reads a tokenizer from the bytes of a .model file. `origin` names it in errors."""
    definition, bos, eos = sentencepiece_model.convert(model, origin)
    return Tokenizer(json.dumps(json.loads(definition), ensure_ascii=False), bos, eos, sentencepiece=model)
