import runpy
from collections import Counter

import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

import minimind_ds
from minimind_ds import Collator, TokenBudgetSampler


def test_the_public_names():
    assert [getattr(minimind_ds, name).__name__ for name in minimind_ds.__all__] == minimind_ds.__all__


@given(sizes=st.lists(st.integers(0, 40), max_size=20), width=st.integers(2, 16))
def test_every_target_once_through_a_data_loader(sizes, width):
    dataset = [[100 * number + place for place in range(size)] for number, size in enumerate(sizes)]
    loader = torch.utils.data.DataLoader(TokenBudgetSampler(dataset, width), batch_size=3, collate_fn=Collator(width))
    targets = Counter(label for batch in loader for label in batch["labels"].flatten().tolist() if label != -100)
    assert targets == Counter(token for tokens in dataset for token in tokens[1:])


def test_transformers_keeps_packed_documents_apart():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, **sizes))
    dataset = [{"input_ids": torch.randint(50, (size,))} for size in (3, 9, 5, 7)]
    rows = TokenBudgetSampler(dataset, 16)
    alone = [model(d["input_ids"][None], labels=d["input_ids"][None]).loss * (len(d["input_ids"]) - 1) for d in dataset]
    assert model(**Collator(16)(list(rows))).loss.item() == pytest.approx(sum(alone).item() / 20, rel=1e-5)


@pytest.mark.parametrize("name", ["data_loader", "trainer", "train_from_python"])
def test_the_examples_learn(name, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    losses = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["losses"]
    assert losses[-1] < losses[0] - 0.2
