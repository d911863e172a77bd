"""`eval --against` for losses, and `report` on a sweep."""

import numpy as np
import pytest
from helpers import metrics, train

from minimind_ds.evaluation.paired_loss import DocumentLosses, compared


def test_the_interval_holds_the_true_difference_95_times_in_100():
    chance, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        sizes, hardness = chance.lognormal(5, 0.6, 150), chance.normal(2, 0.5, 150)
        first, second = (DocumentLosses(sizes * (hardness + chance.normal(gap, 0.1, 150)), sizes) for gap in (0.02, 0))
        low, high = compared(first, second)["difference_interval"]
        hits += low < 0.02 < high
    assert 925 < hits < 975


def test_a_reply_that_one_model_sees_only_a_part_of_is_not_paired():
    whole = DocumentLosses(np.array([100.0, 210, 900]), np.array([50.0, 100, 400]))
    cut = DocumentLosses(np.array([100.0, 210, 100]), np.array([50.0, 100, 200]))
    assert (compared(whole, cut)["examples"], compared(whole, cut)["difference"]) == (2, 0)


def test_eval_pairs_documents_across_tokenizers(trained_run, corpus, chats, byte_level_tokenizer, cli, tmp_path):
    byte_level_tokenizer.save(tmp_path)
    other = train(corpus, tmp_path / "run", tokenizer=tmp_path, steps=2).out
    own, theirs = (cli("eval", run, "--data", corpus, "--json")["bits_per_byte"] for run in (trained_run, other))
    both = cli("eval", trained_run, "--against", other, "--data", corpus, "--json")
    assert (both["bits_per_byte"], both["difference"]) == pytest.approx((own, own - theirs), abs=1e-5)
    assert both["difference_interval"][0] < both["difference"] < both["difference_interval"][1] < 0
    shown = cli("eval", other, "--against", other, "--data", chats, "--max-seq-len", 128)
    assert "within the noise" in shown and "seed" in shown


def test_report_joins_seeds_and_plots_the_sweep(corpus, cli, tmp_path):
    runs = {(rate, seed): tmp_path / f"<i>{rate}-{seed}" for rate in (1e-3, 1e-2) for seed in (0, 1)}
    for (rate, seed), out in runs.items():
        train(corpus, out, steps=3, lr=rate, seed=seed, save_every=seed + 1)
    report = cli("report", *runs.values(), "--out", tmp_path / "a.html", "--json")
    assert report["differences"].keys() == {"lr", "seed"}
    assert [group["seeds"] for group in report["groups"]] == [[0, 1], [0, 1]]
    for group in report["groups"]:
        losses = [metrics(runs[group["settings"]["lr"], seed])[-1]["valid_loss"] for seed in (0, 1)]
        assert group["final_loss"] == {"mean": sum(losses) / 2, "least": min(losses), "most": max(losses)}
        tokens = sum(metrics(group["runs"][0], "tokens"))
        assert group["flops"] == pytest.approx(6 * group["parameters"] * tokens, rel=0.1)
    page = (tmp_path / "a.html").read_text()
    assert "Final validation loss by lr" in page and "<i>" not in page
