"""Turn a SentencePiece model into a tokenizer.json that gives the same ids."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sentencepiece
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from minimind_ds.errors import InputError

PROBES = (
    "The quick brown fox, 1234 times.",
    "  def f(x):\n\treturn  x ** 2  # ｆｕｌｌ width \n\n",
    "你好，世界！今天天气很好。😀 naïve",
)
MAX_CONTESTED_TEXTS = 20_000
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
UNIGRAM, BPE = 1, 2
# The fields of SentencePiece's file format that we read: name, number, type, default.
FIELDS = {
    "Piece": [("piece", 1, "STRING", ""), ("score", 2, "FLOAT", "0"), ("type", 3, "INT32", "1")],
    "Trainer": [("model_type", 3, "INT32", "1"), ("byte_fallback", 35, "BOOL", "false"), ("unk_id", 40, "INT32", "0")],
    "Normalizer": [
        ("precompiled_charsmap", 2, "BYTES", ""),
        ("add_dummy_prefix", 3, "BOOL", "true"),
        ("remove_extra_whitespaces", 4, "BOOL", "true"),
    ],
}


def _parse(model: bytes) -> Any:
    """SentencePiece's generated module wants a newer protobuf than the trackers allow, so the schema is made here."""
    schema = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for message, fields in FIELDS.items():
        declared = schema.message_type.add(name=message)
        for name, number, kind, default in fields:
            declared.field.add(name=name, number=number, type=f"TYPE_{kind}", default_value=default)
    whole = schema.message_type.add(name="Model")
    whole.field.add(name="pieces", number=1, type="TYPE_MESSAGE", type_name=".Piece", label="LABEL_REPEATED")
    whole.field.add(name="trainer_spec", number=2, type="TYPE_MESSAGE", type_name=".Trainer")
    whole.field.add(name="normalizer_spec", number=3, type="TYPE_MESSAGE", type_name=".Normalizer")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model")).FromString(model)


def convert(model: bytes, origin: str) -> tuple[str, str, str]:
    """The definition, the BOS token and the EOS token."""
    try:
        original = sentencepiece.SentencePieceProcessor()
        original.LoadFromSerializedProto(model)  # the constructor skips an empty file, and 0.2.0 then crashes
        proto = _parse(model)
        eos = original.id_to_piece(original.eos_id())
    except (RuntimeError, ValueError, IndexError):
        raise InputError(f"{origin} is neither a tokenizer.json nor a SentencePiece .model with an EOS token") from None
    converted = _build(proto, origin)
    for probe in itertools.chain(PROBES, itertools.islice(_contested_texts(proto), MAX_CONTESTED_TEXTS)):
        if converted.encode(probe).ids != original.encode(probe):
            raise InputError(
                f"{origin} has options or tied scores that cannot be reproduced exactly (ids differ on {probe!r}). "
                "Pass the model's tokenizer.json instead."
            )
    return converted.to_str(), original.id_to_piece(original.bos_id()) if original.bos_id() >= 0 else eos, eos


def _contested_texts(proto: Any) -> Iterator[str]:
    """Texts in which two pieces of the same score overlap.

    SentencePiece's BPE merges the leftmost of those, and a tokenizer.json can only rank one above the other for good.
    """
    if proto.trainer_spec.model_type != BPE:
        return
    pieces = [(piece.piece.replace("▁", " "), piece.score) for piece in proto.pieces if piece.type == NORMAL]
    beginning_with: dict[tuple[float, str], list[str]] = defaultdict(list)
    for text, score in pieces:
        for cut in range(1, len(text)):
            beginning_with[score, text[:cut]].append(text)
    for text, score in reversed(pieces):  # those that were added come last
        for cut in range(1, len(text)):
            yield from (text[:cut] + other for other in beginning_with.get((score, text[cut:]), ()))


def _build(proto: Any, origin: str) -> Tokenizer:
    trainer = proto.trainer_spec
    # With real spaces in the vocabulary, a literal U+2581 in the text falls back to bytes and survives.
    pieces = [(piece.piece.replace("▁", " "), piece) for piece in proto.pieces]
    if trainer.model_type == BPE:
        scores = {text: piece.score for text, piece in pieces if piece.type == NORMAL}
        merges = [
            (text[:cut], text[cut:])
            # Among equal scores the longer piece comes first, so that a run of spaces grows from its left end.
            for text in sorted(scores, key=lambda text: (-scores[text], -len(text)))
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in scores and text[cut:] in scores
        ]
        vocabulary = {text: index for index, (text, _) in enumerate(pieces)}
        unknown = pieces[trainer.unk_id][0]
        tokenizer = Tokenizer(
            models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
        )
    elif trainer.model_type == UNIGRAM:
        # SentencePiece never matches control and byte pieces in text; a hopeless score does the same here.
        scored = [(text, piece.score if piece.type == NORMAL else -1e4) for text, piece in pieces]
        tokenizer = Tokenizer(models.Unigram(scored, trainer.unk_id, trainer.byte_fallback))
    else:
        raise InputError(f"{origin} is a word or character model; only BPE and unigram models are supported")
    spec = proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    undo: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        undo.append(decoders.Strip(" ", 1, 0))
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(undo)
    if not any(re.search("[^ ] ", text) for text, _ in pieces):
        # No piece spans two words, so cutting there changes no id, and lets the encoder cache words.
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" *[^ ]+"), "isolated")
    for text, piece in pieces:
        if piece.type in (CONTROL, UNKNOWN):
            tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True)])
        elif piece.type == USER_DEFINED:
            tokenizer.add_tokens([AddedToken(text, normalized=False)])
    return tokenizer
