import json

import psutil
import pytest
from helpers import CLI, ROOT, SCRIPT, metrics, saved_steps, sentences, started, status, wait_for, write_jsonl

from minimind_ds.runtime.launch_env import deepspeed_command

FLASH = "bf16, varlen attention, compiled"


def test_the_26m_model_keeps_to_its_budgets(machine):
    (run,) = machine.train({"run": "--model 26m --deepspeed-config zero2_rtx3090.json"}).values()
    run.assert_smooth(f"RTX 3090, {FLASH}")
    assert run.has_cuda_graphs
    assert run.most_in_a_step("waits") <= 3
    assert run.most_in_a_step("aten", "triton", "matmuls", "copies") <= 1000


def test_offload_keeps_to_its_budget(machine):
    (run,) = machine.train({"run": "--model 26m --deepspeed-config zero2_offload.json --no-compile"}).values()
    run.assert_smooth("varlen attention, not compiled, offload")
    assert run.most_in_a_step("waits") <= 30


def test_repeated_text_goes_from_noisy_fragments_to_whole_rows_on_one_graph(machine):
    texts = write_jsonl(machine.folder / "texts.jsonl", [" ".join(sentences(12, seed)) for seed in range(8)])
    flags = f"--data {texts} --tokenizer {machine.store} --tokens-per-step 512 --stop-after 95"
    run = machine.train({"run": flags})["run"]
    run.assert_smooth(FLASH)
    assert "dropout" in json.loads((run.out / "run.json").read_text())["summary"]["extras"]
    assert metrics(run.out, "context")[0] < 65 < max(metrics(run.out, "context")[-5:])


def test_every_shipped_config(machine):
    names = sorted(path.name for path in (ROOT / "ds_configs").glob("*.json"))
    special = {
        "zero2_fp16.json": "fp16, varlen attention, compiled",
        "zero2_offload.json": f"{FLASH}, offload",
        "zero3.json": "bf16, varlen attention, not compiled",
    }
    for name, run in machine.train({name: f"--deepspeed-config {name}" for name in names}).items():
        run.assert_smooth(special.get(name, FLASH))


@pytest.mark.parametrize("batching", ["bucketed", "padded"])
def test_changing_shapes_compile_only_in_the_warm_up(machine, batching):
    flags = (
        f"--batching {batching} --tokens-per-step 16384 --stop-after 12"  # on both sides of the compiler's thresholds
    )
    machine.train({"run": flags})["run"].assert_smooth(FLASH)


def test_gradient_checkpointing_with_dropout_and_adamw(machine):
    run = machine.train({"run": "--gradient-checkpointing --dropout 0.1 --optimizer adamw"})["run"]
    run.assert_smooth(f"{FLASH}, gradient checkpointing")


@pytest.mark.parametrize(
    # A T4 has neither bf16 nor FlashAttention, so there the plain kernel is the choice, and no fallback.
    ("card", "engine"),
    [("t4", "Tesla T4, fp16, plain attention, compiled"), ("h100", f"H100 80GB HBM3, {FLASH}")],
)
def test_other_cards_with_the_default_config(machine, card, engine):
    run = machine.train({"run": ""}, card)["run"]
    run.assert_smooth(engine)
    assert run.most_in_a_step("waits") <= 3
    assert run.has_cuda_graphs == (card != "t4")  # a graph cannot hold fp16's loss scale


def test_a_driver_without_cuda_graphs_costs_a_warning_and_not_the_run(machine):
    run = machine.train({"run": "--no-compile"}, NULL_NO_GRAPHS=1)["run"]
    assert [warning.split(" with a CUDA graph failed")[0] for warning in run.warnings] == ["training", "Muon"]
    assert metrics(run.out, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(("card", "engine"), [("3090", FLASH), ("t4", "plain attention, compiled"), ("h100", FLASH)])
def test_int8_matmuls_compile_and_wait_no_more(machine, card, engine):
    runs = machine.train({matmul: f"--matmul {matmul}" for matmul in ("plain", "int8")}, card)
    runs["int8"].assert_smooth(f"{engine}, int8 matmuls")
    assert runs["int8"].most_in_a_step("waits") <= runs["plain"].most_in_a_step("waits")


def test_two_ranks_under_the_launcher_killed_and_resumed_then_one_rank_then_eval_and_generate(machine):
    out = machine.folder / "run"
    flags = machine.flags("run", "--deepspeed_config ds_configs/zero2.json --steps 40 --save-every 2 --log-samples")
    command = [*deepspeed_command(2), SCRIPT, *flags, "--stop-after", 38]
    with started(command, machine.environment(NULL_GPUS=2), cwd=ROOT) as job:
        wait_for(lambda: saved_steps(out) or job.poll() is not None, seconds=1500)
        assert job.poll() is None, job.output()
        processes = psutil.Process(job.pid).children(recursive=True)
        sockets = [one for process in processes for one in process.net_connections()]
        for process in processes:
            process.kill()
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    output = machine.run(command, NULL_GPUS=2, TORCH_LOGS="graph_breaks,recompiles").stdout
    assert all(words in output for words in ("x ranks 2", FLASH, "resuming from step"))
    assert not [word for word in ("warning:", "graph break", "recompiling") if word in output.lower()]

    assert "resuming from step 38" in machine.run([*CLI, "train", "--out", out]).stdout
    assert (status(out), metrics(out, "step")) == ("finished", list(range(1, 41)))
    assert '"kind": "sample"' in (out / "events.jsonl").read_text()

    figures = json.loads(machine.run([*CLI, "eval", out, "--data", machine.store, "--json"]).stdout.splitlines()[-1])
    assert figures["tokens"] > 0
    written = machine.run([*CLI, "generate", out, "--prompt", "The", "--max-new-tokens", 8, "--seed", 0]).stdout
    assert written.startswith("The")


def test_stage_3_on_two_ranks_gives_no_warning(machine):
    runs = [{"flags": machine.flags("run", "--deepspeed-config zero3.json")}]
    command = [
        *deepspeed_command(2),
        "--no_local_rank",
        "rehearsal/observed.py",
        machine.folder / "r",
        json.dumps(runs),
    ]
    output = machine.run(command, NULL_GPUS=2).stdout
    assert "saved and stopped at step 4" in output
    assert "barrier()" not in output


def test_running_out_of_memory_before_the_first_step_and_after_it(machine):
    # The limit is out of reach, so that only the allocator's own error can shrink the micro-batch.
    flags = "--no-compile --micro-batch-size 64 --accumulation-steps 1 --memory-limit 100GB"
    early = machine.train({"early": flags}, NULL_GB=2)["early"]
    assert early.warnings[0].startswith("out of memory: micro-batch 64 -> 32")
    # A CUDA graph keeps its memory, so nothing can take that away in mid-run.
    assert machine.train({"graph": flags}, ballast_bytes=23 * 2**30)["graph"].warnings == []
    late = machine.train({"late": f"{flags} --no-cuda-graphs"}, ballast_bytes=23 * 2**30)["late"]
    assert late.warnings[0].startswith("out of memory: micro-batch 64 -> 32")
    assert metrics(late.out, "tokens") == metrics(early.out, "tokens")
    assert '"step": 2' in (late.out / "events.jsonl").read_text().splitlines()[0]


def test_a_compiled_run_says_that_a_smaller_micro_batch_makes_it_pause(machine):
    flags = "--micro-batch-size 64 --accumulation-steps 1 --memory-limit 100GB --no-cuda-graphs"
    run = machine.train({"run": flags}, ballast_bytes=23 * 2**30)["run"]
    assert "Training pauses while the model is compiled again" in run.warnings[0]
    assert run.counts[-1]["graphs"] > run.counts[0]["graphs"]


def test_the_main_job_on_two_gpus_waits_no_more_than_on_one_at_any_compression(machine):
    """The bare command for the 26M model, and then each way of sending its gradient."""
    flags = {"auto": "--model 26m", **{level: f"--compression {level}" for level in ("none", "bf16", "int4")}}
    for name, run in machine.train(flags, ranks=2).items():
        run.assert_smooth(FLASH)
        assert run.most_in_a_step("waits") <= 3, name
        assert min(metrics(run.out, "sent_bytes")) > 0


def test_the_examples_changed_models_compile_whole(machine):
    flags = {name: f"--model-code examples/{name}.py" for name in ("squared_relu", "gated_attention")}
    for run in machine.train(flags).values():
        run.assert_smooth(FLASH)
        assert run.most_in_a_step("waits") <= 3
