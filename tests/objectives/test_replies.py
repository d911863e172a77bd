"""Replies that share their prompt, on-policy distillation, and the later stages' defaults."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import lively, metrics, resolved, train, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from stages import stage_flags

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.collate import batch_of
from minimind_ds.data.sample.examples import Segment, Style
from minimind_ds.data.sample.packing import each_piece
from minimind_ds.errors import InputError
from minimind_ds.model import attention
from minimind_ds.model.presets import PRESETS
from minimind_ds.model.transformer import ComputePath, Transformer
from minimind_ds.objectives.frozen import SeparateModel
from minimind_ds.objectives.log_probabilities import target_log_probabilities
from minimind_ds.objectives.objective import LOSS, RunContext
from minimind_ds.objectives.on_policy import OnPolicyDistillation
from minimind_ds.objectives.replies import Replies
from minimind_ds.runtime.cluster import Cluster

SHAPE = PRESETS["tiny"]
GROUPS = st.lists(
    st.tuples(st.integers(1, 20), st.lists(st.integers(1, 12), min_size=1, max_size=5)), min_size=1, max_size=4
)


def groups_of(lengths):
    chance, groups = np.random.default_rng(0), []
    for prompt_length, reply_lengths in lengths:
        prompt = chance.integers(300, size=prompt_length)
        whole = [np.append(prompt, chance.integers(300, size=length)) for length in reply_lengths]
        targets = [np.where(np.arange(len(one)) < prompt_length, IGNORE, one)[1:] for one in whole]
        groups.append([Segment(one[:-1], own, chance.normal()) for one, own in zip(whole, targets, strict=True)])
    return groups


def batch_for(groups, shares=True):
    replies = Replies(groups, 48, shares)
    rows = [[segment for piece in each_piece(row) for segment in replies.read(piece)] for row in replies.rows]
    return batch_of(rows, len(rows), replies.max_seq_len, Style(shares_prompts=shares))


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def as_flash_attention_does(queries, keys, values, offsets, key_offsets, *lengths, **options):
    """Document by document, under a causal mask that ends at the last query and the last key."""
    parts = []
    for first, end, first_key, end_key in zip(offsets, offsets[1:], key_offsets, key_offsets[1:], strict=False):
        own = [tensor[first_key:end_key].repeat_interleave(2, dim=1).transpose(0, 1) for tensor in (keys, values)]
        mask = torch.ones(end - first, end_key - first_key).tril(int(end_key - first_key - end + first)).bool()
        parts.append(torch.nn.functional.scaled_dot_product_attention(queries[first:end].transpose(0, 1), *own, mask))
    return [torch.cat(parts, dim=1).transpose(0, 1).contiguous()]


@pytest.mark.parametrize("kernel", [attention.plain, attention.matmul, attention.by_document, attention.varlen])
@settings(max_examples=15)
@given(lengths=GROUPS)
def test_a_shared_prompt_gives_the_gradient_of_a_copy_for_each_reply(kernel, lengths):
    model, groups = Transformer(SHAPE, lively(SHAPE)), groups_of(lengths)

    def weighted(batch):
        return (batch.sum_by_segment(target_log_probabilities(model, batch)) * batch.segment_weights).sum()

    alone = [batch_of([[segment]], 1, len(segment.inputs)) for group in groups for segment in group]
    wanted = gradient(model, sum(map(weighted, alone)))
    model.use(ComputePath(kernel))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops.aten, "_flash_attention_forward", as_flash_attention_does)
        assert (gradient(model, weighted(batch_for(groups))) - wanted).norm() < 1e-4 * wanted.norm()


def test_a_prompt_is_computed_once():
    groups = groups_of([(21, [3] * 8)])
    assert [int(batch_for(groups, shares).row_lengths.sum()) for shares in (True, False)] == [20 + 8 * 3, 8 * 23]


def test_on_policy_distillation_has_the_gradient_of_the_reverse_divergence(tokenizer):
    larger = replace(SHAPE, layers=3, vocab_size=600)
    student, teacher = Transformer(SHAPE, lively(SHAPE)), Transformer(larger, lively(larger))
    groups = groups_of([(5, [3, 7]), (9, [4])])
    objective = OnPolicyDistillation(teacher="teacher", temperature=0.7)
    objective.begin(RunContext(tokenizer, Cluster(), SeparateModel(teacher)))
    got = gradient(student, objective.sums(student, batch_for(groups))[LOSS])
    objective.close()

    loss = 0
    for segment in (segment for group in groups for segment in group):
        inputs, is_reply = torch.tensor(segment.inputs)[None], torch.tensor(segment.targets != IGNORE)
        bounds = attention.DocumentBounds(torch.arange(inputs.shape[1])[None])
        ours, theirs = (
            model.lm_head(model(inputs, bounds))[0, is_reply, : tokenizer.size] for model in (student, teacher)
        )
        both = [torch.distributions.Categorical(logits=logits) for logits in (ours, theirs, ours / 0.7)]
        loss += torch.distributions.kl_divergence(both[0], both[1]).sum()
        loss -= segment.weight * both[2].log_prob(torch.tensor(segment.targets)[is_reply]).sum()
    wanted = gradient(student, loss)
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


QUESTION = {"question": "the model"}


@pytest.mark.parametrize(
    ("record", "flags", "objective"),
    [
        ({"prompt": "the model"}, {}, "on-policy distillation"),
        (QUESTION | {"id": 7}, {}, "on-policy distillation"),
        ({"messages": [{"role": "user", "content": "the model"}]}, {}, "on-policy distillation"),
        ({"mine": "the model"}, {"prompt_template": "{mine}"}, "on-policy distillation"),
        (QUESTION | {"answer": "reads a row."}, {"max_new_tokens": 8}, "on-policy distillation"),
        (QUESTION | {"answer": "7"}, {"reward": "answer"}, "on-policy distillation"),
        (QUESTION | {"answer": "reads a row."}, {}, "distillation"),
        ({"text": "the model"}, {}, "distillation"),
    ],
)
def test_the_data_tells_which_distillation_it_is(stage_files, tmp_path, record, flags, objective):
    data = write_jsonl(tmp_path / "data.jsonl", [record] * 4)
    models = {"init_from": stage_files / "chat", "teacher": stage_files / "teacher", "model": None, "max_seq_len": None}
    assert resolved(data, tmp_path / "run", **models, **flags).config.objective == objective


def test_a_teacher_with_another_tokenizer_is_refused_with_the_way_round(stage_files, chats, tmp_path):
    train(chats, tmp_path / "other", steps=1, max_seq_len=96)
    with pytest.raises(InputError, match=r"another tokenizer.*minimind-ds generate TEACHER"):
        resolved(out=tmp_path / "run", **stage_flags("on-policy", stage_files) | {"teacher": tmp_path / "other"})


def with_defaults(stage, files, **changes):
    return {**stage_flags(stage, files), "lr": None, "warmup_steps": None, "tokens_per_step": None} | changes


def test_by_default_a_student_nears_its_teacher(stage_files, tmp_path):
    flags = with_defaults("on-policy", stage_files, steps=30)
    train(out=tmp_path, **flags)
    divergences = metrics(tmp_path, "kl")
    assert np.mean(divergences[-5:]) < 0.6 * np.mean(divergences[:5])


def test_by_default_dpo_learns_pairs_that_the_model_gets_wrong(stage_files, tmp_path):
    train(out=tmp_path, **with_defaults("dpo", stage_files, steps=20))
    assert metrics(tmp_path, "loss")[-1] < 0.62 and metrics(tmp_path, "reward_accuracy")[-1] == 1


def test_by_default_lora_learns_about_as_much_as_a_full_fine_tune(stage_files, tmp_path):
    records = [{"question": f"row {number}", "answer": "x + 1 return def the."} for number in range(16)]
    data, gains = write_jsonl(tmp_path / "data.jsonl", records), []
    for rank in (16, None):
        train(out=tmp_path / str(rank), **with_defaults("lora", stage_files, data=data, lora_rank=rank, steps=40))
        gains.append(metrics(tmp_path / str(rank), "loss")[0] - metrics(tmp_path / str(rank), "loss")[-1])
    assert gains[0] > 0.7 * gains[1] > 1


def test_replies_that_the_model_knows_get_a_lower_rate_unless_one_is_stated(stage_files, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"question": "row", "answer": "x + 1 return def the."}] * 4)
    flags = with_defaults("lora", stage_files, data=data, lora_rank=None, schedule="constant", warmup_steps=0)
    train(out=tmp_path / "new", **flags | {"steps": 100})
    [full_rate] = set(metrics(tmp_path / "new", "lr"))
    again = flags | {"init_from": tmp_path / "new", "steps": 3}
    train(out=tmp_path / "known", **again)
    train(out=tmp_path / "stated", **again | {"lr": 1e-5})
    first_loss = metrics(tmp_path / "known", "loss")[0]
    assert first_loss < 0.2
    assert metrics(tmp_path / "known", "lr")[0] == pytest.approx(full_rate * first_loss / 0.25)
    assert metrics(tmp_path / "stated", "lr") == [1e-5] * 3
