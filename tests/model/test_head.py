import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.batch import IGNORE
from minimind_ds.model import head
from minimind_ds.model.head import Head, chunk_losses_and_gradients


def loss_and_gradients(run_chunk, weight, hidden, targets, scale, per_token=None):
    layer = Head(*weight.shape).to(weight.dtype)
    layer.weight.data.copy_(weight)
    layer.run_chunk = run_chunk
    hidden = hidden.clone().requires_grad_()
    arguments = hidden, targets, per_token, torch.arange(len(targets))
    loss = layer(*arguments, summed=True)
    with torch.no_grad():
        torch.testing.assert_close(layer(*arguments, summed=True), loss)
    return loss, *torch.autograd.grad(loss.sum() * scale, (hidden, layer.weight))


def two_terms(logits, targets, places):
    return torch.stack([logits.logsumexp(1) * places.cos(), logits[:, 0]], dim=1) * (targets != IGNORE)[:, None]


@pytest.mark.parametrize("per_token", [None, two_terms])
@given(tokens=st.integers(1, 40), chunk=st.integers(1, 50), ignored=st.floats(0, 1), seed=st.integers(0, 999))
def test_any_chunking_gives_autograds_loss_and_gradients(per_token, tokens, chunk, ignored, seed):
    torch.manual_seed(seed)
    targets = torch.randint(11, (tokens,)).masked_fill(torch.rand(tokens) < ignored, IGNORE)
    inputs = (torch.randn(11, 4), torch.randn(tokens, 4), targets, 0.37, per_token)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "chunk_tokens", lambda *sizes: chunk)
        torch.testing.assert_close(
            loss_and_gradients(chunk_losses_and_gradients, *inputs), loss_and_gradients(None, *inputs)
        )


def test_a_large_chunk_of_one_token_does_not_overflow_fp16():
    inputs = (torch.zeros(8, 4).half(), torch.full((20_000, 4), 50.0).half(), torch.zeros(20_000).long(), 1e-3)
    weight_gradient = loss_and_gradients(chunk_losses_and_gradients, *inputs)[2]
    assert weight_gradient[0].tolist() == pytest.approx([-7 / 8 * 50 * 20] * 4, rel=1e-2)


def test_no_chunk_is_over_the_budget():
    sizes = []

    def run_chunk(hidden, *others):
        sizes.append(len(hidden))
        return chunk_losses_and_gradients(hidden, *others)

    loss_and_gradients(run_chunk, torch.randn(50_000, 2), torch.randn(300, 2), torch.zeros(300).long(), 1)
    assert sizes == [100, 100, 100]
