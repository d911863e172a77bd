"""Load a tokenizer from its files, with the tokens, EOS and chat template that transformers would find there."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from minimind_ds import hub
from minimind_ds.data.read.plain_text import END_OF_TEXT
from minimind_ds.data.tokenize.tokenizer import TURN_END, TURN_START, Tokenizer, from_sentencepiece
from minimind_ds.errors import InputError
from minimind_ds.files import read_json

USUAL_BOS = (TURN_START, "<s>", "<|begin_of_text|>", "<bos>", END_OF_TEXT)
USUAL_EOS = (TURN_END, "</s>", "<|end_of_text|>", "<eos>", END_OF_TEXT)
CONFIG = "tokenizer_config.json"
TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
Config = dict[str, Any]


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Loads it from a tokenizer.json, a SentencePiece .model, a folder that holds one, or a hub name."""
    path = _main_file(hub.locate(name, hub.TOKENIZER_FILES))
    config = _beside(path, "special_tokens_map.json") | _beside(path, CONFIG)
    bare = None if path.suffix == ".json" else from_sentencepiece(path.read_bytes(), str(path))
    definition = bare.definition if bare else json.dumps(read_json(path), ensure_ascii=False)
    try:
        engine = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is not a tokenizer.json: {error}") from None
    if _add_listed_tokens(engine, path, config):
        definition = json.dumps(json.loads(engine.to_str()), ensure_ascii=False)
    vocabulary = engine.get_vocab()

    def marker(key: str, usual: Sequence[str]) -> str | None:
        return next((token for token in (_content(config.get(key)), *usual) if token in vocabulary), None)

    eos = marker("eos_token", [bare.eos] if bare else USUAL_EOS)
    if eos is None:
        raise InputError(f"{path} has no end-of-text token. Name one as eos_token in {path.with_name(CONFIG)}.")
    bos, separator = marker("bos_token", [bare.bos] if bare else USUAL_BOS) or eos, None
    if "bos_token" in config and config["bos_token"] is None:
        separator = END_OF_TEXT if END_OF_TEXT in vocabulary else eos
    adds_bos = bool(config.get("add_bos_token", engine.encode("").ids[:1] == [vocabulary[bos]])) and not separator
    tokenizer = Tokenizer(definition, bos, eos, _template(path, config), separator=separator, adds_bos=adds_bos)
    # With more tokens, the .model file is no longer the whole tokenizer.
    return replace(tokenizer, sentencepiece=bare.sentencepiece) if bare and definition == bare.definition else tokenizer


def _main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for file in (path / "tokenizer.json", path / "model/tokenizer.json", *sorted(path.glob("*.model"))):
        if file.is_file():
            return file
    raise InputError(f"{path} holds neither a tokenizer.json nor a SentencePiece .model")


def _beside(path: Path, name: str) -> Config:
    return read_json(path.with_name(name)) if path.with_name(name).is_file() else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _template(path: Path, config: Config) -> str | None:
    file = path.with_name("chat_template.jinja")
    template = file.read_text("utf-8") if file.is_file() else config.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _add_listed_tokens(engine: tokenizers.Tokenizer, path: Path, config: Config) -> bool:
    """Add the tokens that only the files beside `path` have. Returns whether there were any."""
    named = [_content(value) for key, value in config.items() if key.endswith("_token")]
    named += map(_content, config.get("additional_special_tokens") or [])
    try:
        listed = {
            int(index): {"content": text, "special": text in named, "normalized": False}
            for text, index in _beside(path, "added_tokens.json").items()
        }
        for index, token in (config.get("added_tokens_decoder") or {}).items():
            listed[int(index)] = {option: token[option] for option in TOKEN_OPTIONS if option in token}
        missing = [(index, listed[index]) for index in sorted(listed) if engine.id_to_token(index) is None]
        engine.add_tokens([tokenizers.AddedToken(**token) for _, token in missing])
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputError(f"the added tokens in {path.with_name(CONFIG)} or added_tokens.json are malformed") from None
    for index, token in missing:
        if (given := engine.token_to_id(token.get("content", ""))) != index:
            raise InputError(
                f"the files beside {path} give {token.get('content')!r} the id {index}, but it would get {given}. "
                "They belong to another tokenizer, or leave a gap in its ids."
            )
    return bool(missing)
