"""GGUF for llama.cpp, written directly, and a Modelfile for ollama."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minimind_ds.data.tokenize.chat import ChatFormat, stop_ids_of
from minimind_ds.data.tokenize.tokenizer import BYTE_TOKEN, Tokenizer
from minimind_ds.errors import InputError, missing_extra
from minimind_ds.files import atomic_file
from minimind_ds.generation.loaded_model import may_chat
from minimind_ds.model.folder import SavedModel
from minimind_ds.model.hf_config import usual_attention_factor
from minimind_ds.model.layers import Weights
from minimind_ds.model.rope import frequencies
from minimind_ds.model.shape import ARCHITECTURES, GRANITE_MOE, ModelShape, RopeScaling

try:
    import gguf
except ImportError:
    raise missing_extra("gguf", "--format gguf") from None

Q8_BLOCK = 32
EXPERT_TENSOR = re.compile(r".*\.(?P<layer>\d+)\.mlp\.(?P<kind>\w+)\.(?P<number>\d+)\.(?P<projection>\w+)_proj\.weight")
FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(path: Path, model: SavedModel, weights: Weights, tokenizer: Tokenizer, dtype: str) -> None:
    """Write the weights, the shape and the tokenizer as one file."""
    shape, architecture = model.shape, ARCHITECTURES[model.shape.architecture]
    with atomic_file(path) as partial:
        writer = gguf.GGUFWriter(partial, architecture.gguf_name)
        writer.add_name(path.stem)
        writer.add_file_type(FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_context_length(shape.max_positions)
        writer.add_embedding_length(shape.hidden_size)
        writer.add_block_count(shape.layers)
        writer.add_feed_forward_length(shape.intermediate_size)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.head_dim)
        writer.add_value_length(shape.head_dim)
        writer.add_rope_dimension_count(shape.head_dim)
        writer.add_rope_freq_base(shape.rope_theta)
        writer.add_layer_norm_rms_eps(shape.eps)
        writer.add_vocab_size(shape.vocab_size)
        is_chat = may_chat(model, tokenizer)
        _add_tokenizer(writer, tokenizer, shape.vocab_size, is_chat)
        # Our documents start with BOS, and a chat template writes its own opening. Another's tokenizer says for itself.
        writer.add_add_bos_token(not is_chat if model.trained_on else tokenizer.adds_bos)
        _add_rope_scaling(writer, shape)
        _add_experts(writer, shape)
        for name, tensor in _tensors(weights, shape):
            _add_tensor(writer, name, tensor.numpy(), dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _add_rope_scaling(writer: Any, shape: ModelShape) -> None:
    scaling = shape.rope_scaling
    if scaling is None:
        return
    if scaling.rope_type == "llama3":  # as a tensor of what each frequency is divided by
        if shape.architecture != "llama":
            raise InputError(
                f"llama.cpp has no llama3 RoPE scaling for a {shape.architecture} model; export hf instead"
            )
        plain, scaled = (
            frequencies(shape.head_dim, shape.rope_theta, one, torch.device("cpu")) for one in (None, scaling)
        )
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
        return
    writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.rope_type))
    writer.add_rope_scaling_factor(scaling.factor)
    if scaling.rope_type == "yarn":
        if (scaling.beta_fast, scaling.beta_slow) != (RopeScaling.beta_fast, RopeScaling.beta_slow):
            raise InputError("llama.cpp takes YaRN only with beta_fast 32 and beta_slow 1; export hf instead")
        writer.add_rope_scaling_orig_ctx_len(int(scaling.original_max_position_embeddings))
        # llama.cpp always applies the usual factor, times this.
        writer.add_rope_scaling_attn_factors(scaling.attention_factor / usual_attention_factor(scaling.factor))


def _add_experts(writer: Any, shape: ModelShape) -> None:
    if shape.experts is None:
        return
    writer.add_expert_count(shape.experts.count)
    writer.add_expert_used_count(shape.experts.active)
    writer.add_expert_feed_forward_length(shape.intermediate_size)
    if shape.architecture == GRANITE_MOE:
        writer.add_expert_shared_feed_forward_length(shape.experts.shared_size)
        writer.add_attention_scale(shape.head_dim**-0.5)
        for add_scale in (writer.add_embedding_scale, writer.add_residual_scale, writer.add_logit_scale):
            add_scale(1.0)


def _tensors(weights: Weights, shape: ModelShape) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights under llama.cpp's names, with each layer's experts stacked."""
    architecture = ARCHITECTURES[shape.architecture]
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.gguf_name)
    names = gguf.get_tensor_name_map(family, shape.layers)
    for name, tensor in weights.items():
        if architecture.gguf_interleaves_rope and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleaved(tensor, shape.head_dim)
        expert = EXPERT_TENSOR.fullmatch(name)
        if expert is None or shape.experts is None:
            yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), tensor
        elif expert["kind"] == "shared_experts":
            yield f"blk.{expert['layer']}.ffn_{expert['projection']}_shexp.weight", tensor
        elif expert["number"] == "0":
            each = [weights[name.replace("experts.0.", f"experts.{number}.")] for number in range(shape.experts.count)]
            yield f"blk.{expert['layer']}.ffn_{expert['projection']}_exps.weight", torch.stack(each)


def _interleaved(projection: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's Llama rotates neighbouring pairs, where ours rotates the two halves of a head."""
    return projection.view(-1, 2, head_dim // 2, projection.shape[1]).transpose(1, 2).reshape(projection.shape)


def _add_tensor(writer: Any, name: str, array: Any, dtype: str) -> None:
    if array.ndim == 1 or dtype == "f32" or "ffn_gate_inp" in name:
        writer.add_tensor(name, array)
    elif dtype == "q8_0" and array.shape[-1] % Q8_BLOCK == 0:
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quants.quantize(array, q8_0), raw_dtype=q8_0)
    else:
        writer.add_tensor(name, array.astype(np.float16))


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int, is_chat: bool) -> None:
    spec, kinds = tokenizer.spec, gguf.TokenType
    if spec["model"].get("type", "BPE") != "BPE":
        raise InputError(f"llama.cpp cannot give the ids of a {spec['model']['type']} tokenizer; only BPE exports")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
    tokens, types = [f"[PAD{index}]" for index in range(vocab_size)], [kinds.UNUSED] * vocab_size
    for token, index in tokenizer.vocabulary.items():
        is_byte = not tokenizer.is_byte_level and BYTE_TOKEN.fullmatch(token)
        tokens[index], types[index] = token, kinds.BYTE if is_byte else kinds.NORMAL
    for added in spec["added_tokens"]:
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        _add_sentencepiece(writer, spec, tokens, merges)
        # llama.cpp looks for an added token in the text as it stands, before it marks the spaces.
        tokens = [
            token if kind == kinds.USER_DEFINED else token.replace(" ", "▁")
            for token, kind in zip(tokens, types, strict=True)
        ]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id if is_chat else tokenizer.text_end_id)
    writer.add_add_eos_token(False)
    if is_chat:
        writer.add_chat_template(tokenizer.chat_template)
        # Besides EOS, llama.cpp stops at an "end of turn" and an "end of message" token.
        closers = [token for token in stop_ids_of(tokenizer, may_chat=True) if token != tokenizer.eos_id]
        for closer, add in zip(closers, (writer.add_eot_token_id, writer.add_eom_token_id), strict=False):
            add(closer)


def _add_sentencepiece(writer: Any, spec: dict[str, Any], tokens: list[str], merges: list[list[str]]) -> None:
    steps = json.dumps([spec["normalizer"], spec["pre_tokenizer"]])
    if not spec["model"].get("byte_fallback") or any(name in steps for name in ("Precompiled", "NFK", "Lowercase")):
        raise InputError("this tokenizer normalises text or has no byte fallback, so llama.cpp would give other ids")
    # llama.cpp merges by score, so a token scores by the first merge that makes it.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix("Prepend" in steps or '"first"' in steps or '"always"' in steps)
    if (unknown := spec["model"].get("unk_token")) in tokens:
        writer.add_unk_token_id(tokens.index(unknown))


def _pre_tokenizer_name(tokenizer: Tokenizer) -> str:
    """llama.cpp knows word splitters only by name. A wrong name would give other ids with no error."""
    spec = tokenizer.spec
    splitter = spec["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds, last = [step.get("type") for step in steps], steps[-1]
    if not last.get("add_prefix_space") and (spec["normalizer"] or {"type": "NFC"})["type"] == "NFC":
        if kinds == ["ByteLevel"] and last.get("use_regex", True):
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
            return "smollm"
        if tokenizer.splits_as_qwen2:
            return "qwen2"
        if (
            kinds == ["Split", "ByteLevel"]
            and r"?\p{L}+|\p{N}{1,3}| ?" in steps[0]["pattern"].get("Regex", "")
            and spec["model"].get("ignore_merges")
        ):
            return "llama-bpe"
    raise InputError(f"llama.cpp has no known match for this tokenizer's word splitting ({kinds}); export hf instead")


def modelfile(gguf_name: str, model: SavedModel, tokenizer: Tokenizer) -> str:
    """The text of ollama's Modelfile."""
    lines = [f"FROM {json.dumps('./' + gguf_name, ensure_ascii=False)}"]
    if not may_chat(model, tokenizer):
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        chat = ChatFormat(tokenizer)
        lines.append(f'TEMPLATE """{_ollama_template(chat)}"""')
        lines += [f"PARAMETER stop {json.dumps(tokenizer.decode([token]))}" for token in chat.stop_ids]
    if "max_seq_len" in model.trained and not model.shape.rope_scaling:
        lines.append(f"PARAMETER num_ctx {model.trained['max_seq_len']}")
    return "\n".join(lines) + "\n"


def _ollama_template(chat: ChatFormat) -> str:
    """A Go template that writes a conversation as the model's own template does, up to the next reply."""

    def rendered(*turns: tuple[str, str]) -> str:
        return chat.text([{"role": role, "content": content} for role, content in turns], prompt=True)

    # Marks stand in for the messages, and the template's own text is what lies between them.
    system, first, reply, second = "\1", "\2", "\3", "\4"
    turns = [("user", first), ("assistant", reply), ("user", second)]
    opening = rendered(("system", system), *turns).partition(first)[0].replace(system, "{{ .System }}")
    default_opening, to_reply, to_question, asking = re.split(f"[{first}{reply}{second}]", rendered(*turns))
    return (
        "{{ if .System }}" + opening + "{{ else }}" + default_opening + "{{ end }}"
        "{{ range $i, $message := .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        "{{ if eq (len (slice $.Messages $i)) 1 }}" + asking + "{{ else }}" + to_reply + "{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        "{{ if gt (len (slice $.Messages $i)) 1 }}" + to_question + "{{ end }}"
        "{{ end }}{{ end }}"
    )
