import contextlib
from dataclasses import replace

import pytest
import torch
from helpers import VARIANTS, lively
from hypothesis import given, settings
from hypothesis import strategies as st

from minimind_ds.config.replies import Sampling
from minimind_ds.generation import decoding
from minimind_ds.generation.decoding import Batch, Decoder, SequenceState, choose, random_numbers
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.folder import write_model_folder
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer

MODEL = Transformer(PRESETS["tiny"], lively(PRESETS["tiny"]))
STOPS = range(0, 512, 5)


def logits_of(model, tokens):
    return model.lm_head(model(torch.tensor([tokens]), DocumentBounds(torch.arange(len(tokens))[None])))[0]


@contextlib.contextmanager
def as_on_a_gpu(tokens_a_wait):
    """Several tokens for each look at them, and prompts in small parts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(decoding.TOKENS_A_WAIT, "cpu", tokens_a_wait)
        patch.setattr(decoding, "MAX_STRETCH_TOKENS", 4 if tokens_a_wait > 1 else 1024)
        yield


@pytest.mark.parametrize("variant", [None, "yarn", "top 2 and shared"])
def test_cached_decoding_equals_recomputing_everything(variant):
    shape = replace(PRESETS["tiny"], **VARIANTS.get(variant, {}))
    model, tokens = Transformer(shape, lively(shape)), [1, 5, 9]
    written = list(Decoder(model, Sampling(12, temperature=0), [], 512).continuation(tokens))
    assert written == logits_of(model, tokens + written)[2:-1].argmax(-1).tolist()
    assert list(Decoder(model, Sampling(temperature=0), [written[0]], 512).continuation(tokens)) == []


TOKENS = st.lists(st.integers(0, 511), min_size=1, max_size=9)


@settings(max_examples=25)
@given(
    cases=st.lists(st.tuples(TOKENS | st.just([7, 7]), st.integers(0, 99), TOKENS), min_size=1, max_size=7),
    prefix=st.sampled_from([[], list(range(11))]),
    rows=st.integers(1, 4),
    tokens_a_wait=st.sampled_from([1, 3]),
    penalty=st.sampled_from([1.0, 1.5]),
)
def test_a_sequence_is_the_same_in_any_batch(cases, prefix, rows, tokens_a_wait, penalty):
    """Each pauses at its first stop token, is given more tokens a step later, and ends at its second."""
    decoder = Decoder(MODEL, Sampling(24, 1.0, 0, 1.0, penalty), STOPS, 512)

    def run(some, rows):
        sequences = [SequenceState.of(prefix + prompt, seed, 24) for prompt, seed, _ in some]
        inserts = {sequence: insert for sequence, (_, _, insert) in zip(sequences, some, strict=True)}
        batch, waiting, paused = Batch(decoder, rows, 44), list(sequences), []
        while waiting or batch.sequences:
            if joining := waiting[: rows - len(batch.sequences)]:
                batch.add(joining)
                del waiting[: len(joining)]
            stopped = batch.advance()
            for sequence in paused:
                sequence.tokens += inserts.pop(sequence)
            if paused:
                batch.resume(paused)
            paused = [one for one in stopped if one in inserts and len(one.tokens + inserts[one]) < one.end]
            for sequence in set(stopped) - set(paused):
                batch.remove(sequence)
        return sequences

    with as_on_a_gpu(tokens_a_wait):
        together = run(cases, rows)
    assert [sequence.tokens for sequence in together] == [run([case], 1)[0].tokens for case in cases]
    for sequence in together if penalty == 1 else []:
        chances = logits_of(MODEL, sequence.tokens).log_softmax(-1)
        wanted = sum(chances[place - 1, sequence.tokens[place]].item() for place in sequence.written)
        assert sequence.log_probability == pytest.approx(wanted, rel=1e-4)


def test_a_replys_random_numbers_are_those_that_earlier_releases_drew_one_by_one():
    generator = torch.Generator().manual_seed(2**55 + 1)
    assert torch.equal(
        random_numbers(2**55 + 1, 300), torch.cat([torch.rand(1, generator=generator) for _ in range(300)])
    )


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 1, 4), (3, 1, 3), (0, 0.6, 2)])
def test_sampling_keeps_to_top_k_and_top_p(top_k, top_p, kept):
    chances = torch.tensor([0.4, 0.3, 0.2, 0.1])
    tokens, _ = choose(chances.log().expand(1000, 4), Sampling(1, 1.0, top_k, top_p), torch.arange(1000) / 1000)
    assert (tokens.bincount() / 1000).tolist() == pytest.approx(
        (chances[:kept] / chances[:kept].sum()).tolist(), abs=2e-3
    )


def test_the_repetition_penalty_is_transformers(tokenizer, tmp_path):
    transformers = pytest.importorskip("transformers")
    write_model_folder(tmp_path, MODEL.shape, lively(MODEL.shape), tokenizer, [511], {})
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), [1, 5, 9, 5]
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, repetition_penalty=1.7)
    ours, plain = (
        list(Decoder(MODEL, Sampling(40, 0, repetition_penalty=one), [], 512).continuation(prompt)) for one in (1.7, 1)
    )
    assert theirs[0, 4:].tolist() == ours != plain


@pytest.mark.parametrize("name", ["tokenizer", "byte_level_tokenizer"])
def test_streamed_text_is_whole_characters_whatever_the_tokens(request, name):
    tokenizer = request.getfixturevalue(name)
    text = " the 模型 鑫鑫😀 row"
    assert "".join(tokenizer.decode_stream(tokenizer.encode(text))) == text
    assert "".join(tokenizer.decode_stream(tokenizer.encode("a鑫")[:-1])) == "a"
    stray = [*tokenizer.encode("鑫"), tokenizer.encode("鑫")[0], *tokenizer.encode(" the")]
    assert "".join(tokenizer.decode_stream(stray)) == "鑫\ufffd the"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_the_copy_for_decoding_gives_the_models_logits(dtype, tolerance):
    for length in (1, 7, 100):
        tokens = list(range(length))
        with torch.no_grad(), torch.autocast("cpu", enabled=dtype != torch.float32):
            expected, got = logits_of(MODEL, tokens), logits_of(MODEL.for_decoding(dtype), tokens)
        assert (got - expected).norm() <= tolerance * expected.norm()
