import pytest
import torch
from helpers import lively
from hypothesis import given, settings
from hypothesis import strategies as st

from minimind_ds.inference.generator import Prompt, Sampling, choose, continuation, generate
from minimind_ds.model.attention import DocumentBounds
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import Transformer

MODEL = Transformer(PRESETS["tiny"], lively(PRESETS["tiny"]))
STOPS = range(0, 512, 5)


def by_prompt(prompts, sampling, stop_ids):
    written = [[] for _ in prompts]
    for new in generate(MODEL, prompts, sampling, stop_ids, 512):
        written[new.prompt].append(new.token)
    return written


def test_cached_generation_equals_recomputing_everything():
    tokens = [1, 5, 9]
    written = list(continuation(MODEL, Prompt(tokens), Sampling(max_new_tokens=12, temperature=0), [], 512))
    for _ in range(12):
        hidden = MODEL(torch.tensor([tokens]), DocumentBounds(torch.arange(len(tokens))[None]))
        tokens = [*tokens, int(MODEL.lm_head(hidden)[0, -1].argmax())]
    assert written == tokens[3:]
    assert list(continuation(MODEL, Prompt(tokens[:3]), Sampling(temperature=0), [written[0]], 512)) == []


@settings(max_examples=20)
@given(
    st.lists(st.builds(Prompt, st.lists(st.integers(0, 511), min_size=1, max_size=9), st.integers(0, 99)), min_size=1)
)
def test_a_sequence_is_the_same_in_any_batch(prompts):
    sampling = Sampling(max_new_tokens=8, temperature=1.0)
    together = by_prompt(prompts, sampling, STOPS)
    assert together == [by_prompt([prompt], sampling, STOPS)[0] for prompt in prompts]
    for tokens in together:
        assert not set(tokens[:-1]) & set(STOPS)
        assert len(tokens) == 8 or tokens[-1] in STOPS


def test_finished_sequences_are_no_longer_computed():
    rows = []
    with MODEL.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits))):
        written = by_prompt([Prompt([3], seed) for seed in range(8)], Sampling(30, temperature=2.0), STOPS)
    assert sum(rows) == sum(map(len, written))
    assert rows[0] == 8 > rows[-1]


@pytest.mark.parametrize(("top_k", "top_p", "allowed"), [(0, 1, {0, 1, 2, 3}), (3, 1, {0, 1, 2}), (0, 0.6, {0, 1})])
def test_sampling_keeps_to_top_k_and_top_p(top_k, top_p, allowed):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(200, 4)
    generators = [torch.Generator().manual_seed(seed) for seed in range(200)]
    assert set(choose(logits, Sampling(1, 1.0, top_k, top_p), generators)) == allowed


@pytest.mark.parametrize("name", ["tokenizer", "byte_level_tokenizer"])
def test_streamed_text_is_whole_characters_whatever_the_tokens(request, name):
    tokenizer = request.getfixturevalue(name)
    text = " the 模型 鑫鑫😀 row"
    assert "".join(tokenizer.decode_stream(tokenizer.encode(text))) == text
    assert "".join(tokenizer.decode_stream(tokenizer.encode("a鑫")[:-1])) == "a"
    stray = [*tokenizer.encode("鑫"), tokenizer.encode("鑫")[0], *tokenizer.encode(" the")]
    assert "".join(tokenizer.decode_stream(stray)) == "鑫\ufffd the"
