import json
import shutil

import pytest
import torch
from helpers import ROOT, ds_json, fake_nvidia_smi, metrics, train

from minimind_ds.checks import check
from minimind_ds.errors import InputError
from minimind_ds.model.presets import PRESETS
from minimind_ds.report.diagnosis import diagnose
from minimind_ds.report.page import write_report
from minimind_ds.run_files import as_columns
from minimind_ds.runs.memory_estimate import activation_bytes, saved_bytes
from minimind_ds.runtime import device
from minimind_ds.runtime.cards import CARDS, find_card
from minimind_ds.zero import precision


def test_check_passes_every_shipped_file(cli):
    verdicts = cli("check", "--strict", ROOT / "ds_configs", "--json")["files"]
    assert len(verdicts) == len(list((ROOT / "ds_configs").glob("*.json"))) >= 8
    for verdict in verdicts:
        assert verdict["resumed_exactly"], verdict
        assert 0 < verdict["gradient_error"] < 2e-2, verdict
        assert "a CPU cannot exercise" in verdict["findings"][-1]["message"]


def test_a_file_that_ends_a_shared_launch_costs_the_others_nothing(monkeypatch):
    launches = []

    def launch(folders, timeout):
        launches.append([folder.name for folder in folders])
        for folder in folders:
            if folder.name == "1":
                return "it crashed"
            result = {"precision": "fp32", "gradient_error": 1e-7, "resumed_exactly": True, "ended_at": 0}
            (folder / check.RESULT).write_text(json.dumps(result))
        return None

    monkeypatch.setattr(check, "_launch", launch)
    verdicts = check.check_files(["zero2.json"] * 3, None, lint_only=False, timeout=1)
    assert [verdict.passed() for verdict in verdicts] == [True, False, True]
    assert launches == [["0", "1", "2"], ["1", "2"], ["2"]]


def test_check_fails_on_bad_files_hangs_and_no_files(cli, tmp_path):
    (tmp_path / "cut.json").write_text('{"fp16": {')
    warned = ds_json(tmp_path / "warned.json", zero={"overlap_comm": True})
    assert "not valid JSON" in cli("check", tmp_path / "cut.json", status=1)
    assert cli("check", "--json", status=1) == {"ok": False, "files": []}
    assert "warning" in cli("check", warned, "--lint-only")
    assert "FAILED" in cli("check", warned, "--lint-only", "--strict", status=1)
    assert "counts as a hang" in cli("check", warned, "--timeout", 0.5, status=1)


def test_a_shipped_config_does_not_quietly_stand_in_for_a_lost_one(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "note: this is /" in cli("check", "zero2.json", "--lint-only", "--strict")
    for name in ("ds_configs/zero2.json", "./zero2.json"):
        assert f"no DeepSpeed config at {name}" in cli("check", name, "--lint-only", status=1)


def test_a_cluster_file_is_scaled_down(cli, tmp_path):
    name = ds_json(
        tmp_path / "a.json", train_batch_size=512, train_micro_batch_size_per_gpu=16, gradient_accumulation_steps=2
    )
    assert "x ranks 16" in cli("check", name, "--lint-only")
    values, change = check.scaled_down(check.deepspeed_file.load(name), 16)
    assert values["train_batch_size"] == 16
    assert "micro-batch 4 x accumulation 2 x ranks 2" in change


def test_plan_foretells_the_run(cli, corpus, tmp_path):
    shared = ("--model", "tiny", "--max-seq-len", 32, "--tokens-per-step", 1024)
    plan = cli("plan", "--data", corpus, *shared, "--ranks", 2, "--card", "RTX 3090", "--price-per-hour", 2, "--json")
    assert plan["steps"] == train(corpus, tmp_path, tokens_per_step=1024).step
    assert plan["lr"] == max(metrics(tmp_path, "lr"))
    assert [(way["micro_batch_size"], way["accumulation_steps"]) for way in plan["splits"]][-2:] == [(8, 2), (16, 1)]
    assert plan["fill"]["packed"] > plan["fill"]["padded"]
    assert plan["estimated_cost"] == pytest.approx(plan["estimated_seconds"] / 1800)
    assert "too large" in cli("plan", "--card", "4060", "--tokens-per-step", "256k", "--tokens", "1B")


def test_plan_counts_the_host_and_says_where_it_has_no_rate(cli):
    small_steps = "--steps", 1000, "--micro-batch-size", 8, "--json"
    replayed = cli("plan", "--card", "h100", *small_steps)
    assert replayed["step_time"]["host_seconds"] == 0 and "wait for the host" not in " ".join(replayed["notes"])
    plans = {card: cli("plan", "--card", card, "--batching", "bucketed", *small_steps) for card in ("3090", "h100")}
    for card, slower in (("h100", "host_seconds"), ("3090", "device_seconds")):
        timing = plans[card]["step_time"]
        assert plans[card]["estimated_seconds"] == 1000 * (timing[slower] + timing["update_seconds"]) > 20
    assert ["wait for the host" in " ".join(plan["notes"]) for plan in plans.values()] == [False, True]
    assert "no measured speed for the 3090" in plans["3090"]["notes"][0]
    assert cli("plan", "--card", "t4", "--steps", 1, "--precision", "fp32", "--json")["estimated_seconds"] is None
    with pytest.raises(InputError, match="no speed"):
        cli("plan", "--card", "p100")


def test_cards_are_found_by_the_names_that_cuda_gives():
    names = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA A100-SXM4-40GB": "a100",
        "rtx3090": "3090",
    }
    assert [find_card(name) for name in names] == [CARDS[key] for key in names.values()]
    assert find_card("NVIDIA GeForce RTX 3090 Ti") is None


def test_the_activation_figure_is_what_autograd_saves():
    shape, where = PRESETS["demo"], device.pick()
    predicted = activation_bytes(shape, 2, 512, 2, checkpointing=False, keeps_scores=where.type == "cpu")
    assert saved_bytes(shape, 2, 512, where, torch.bfloat16) == pytest.approx(predicted, rel=0.1)


def test_an_unusable_gpu_is_an_error_in_doctor_and_train(cli, tmp_path, monkeypatch):
    assert {"torch", "device", "bf16", "compiler", "/dev/shm", "mpi"} < {
        c["name"] for c in cli("doctor", "--json")["checks"]
    }
    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path, "NVIDIA GeForce RTX 3090", "550.54", "8.6")["PATH"])
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "torch cannot use" in cli("doctor", status=1)
    with pytest.raises(InputError, match=r"RTX 3090.*pip install .*\+cu126"):
        device.pick()
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert device.pick().type == "cpu"


def test_the_report_is_self_contained_and_keeps_text_as_text(cli, trained_run, tmp_path):
    running = shutil.copytree(trained_run, tmp_path / "<b>跑")
    with (running / "events.jsonl").open("a") as events, (running / "metrics.jsonl").open("a") as log:
        events.write(json.dumps({"step": 1, "kind": "sample", "message": "<script>alert('你好')</script>"}) + "\n")
        log.write('{"step": 61, "los')
    cli("report", trained_run, running, "--out", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert "&lt;script&gt;alert(&#39;你好" in page
    assert not [text for text in ("<script", "<b>跑", " src=", "<link") if text in page]
    assert page.count("<svg") >= 8


@pytest.mark.parametrize(
    ("trouble", "change"),
    [
        (None, lambda step: {}),
        ("Not converging", lambda step: {"loss": 6.0}),
        ("Exploding gradients", lambda step: {"grad_norm": 1.1**step}),
        ("Many skipped steps", lambda step: {"skipped": "non_finite"} if step % 20 == 0 else {}),
        ("Overfitting", lambda step: {"valid_loss": 4 + abs(step - 50) / 50}),
        ("Starved of data", lambda step: {"data_wait": 0.3}),
        ("Low fill", lambda step: {"fill": 0.5}),
        ("Time lost to communication", lambda step: {"communication": 0.5}),
    ],
)
def test_each_trouble_is_named(trouble, change):
    healthy = {"grad_norm": 1.0, "fill": 0.99, "data_wait": 0.0, "communication": 0.01}
    records = [{"step": step, "loss": 6 - step / 50, **healthy, **change(step)} for step in range(100)]
    assert [name for name, _ in diagnose(as_columns(records))] == [trouble] * bool(trouble)


def test_a_packed_run_is_not_told_to_pack():
    metrics = as_columns([{"step": step, "fill": 0.3} for step in range(5)])
    assert "Use --batching packed" not in dict(diagnose(metrics, batching="packed"))["Low fill"]
    assert "Use --batching packed" in dict(diagnose(metrics, batching="padded"))["Low fill"]


def test_two_runs_stand_side_by_side(cli, trained_run, stage_files, tmp_path):
    words = ["report", trained_run, stage_files / "chat", "--out", tmp_path / "both.html"]
    found = cli(*words, "--json")
    assert [run["valid_loss"] for run in found["runs"].values()] == [
        metrics(run)[-1]["valid_loss"] for run in words[1:3]
    ]
    assert any("hold out different data" in warning for warning in found["warnings"])
    assert f"{metrics(trained_run)[-1]['valid_loss']:.4f}" in cli(*words)


def test_a_full_disk_names_the_report(trained_run, tmp_path):
    (tmp_path / ".page.html.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: .*/page.html"):
        write_report([trained_run], tmp_path / "page.html")


@pytest.mark.parametrize(
    ("capability", "wanted"), [((6, 0), "fp32"), ((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 6), "bf16")]
)
def test_a_card_from_before_the_v100_trains_in_fp32(monkeypatch, capability, wanted):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: capability)
    assert precision.choose("auto", None, device.native_formats(torch.device("cuda")), can_emulate=False)[0] == wanted
