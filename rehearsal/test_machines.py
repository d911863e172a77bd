"""The checks of a machine, on good machines and on the bad ones that people rent."""

import json
import sys

import pytest
from helpers import CLI, SCRIPT, fake_nvidia_smi

from minimind_ds.runtime.launch_env import deepspeed_command, free_port


def test_doctor_compiles_a_kernel_on_each_ranks_own_gpu(machine):
    assert "compiled and ran a kernel on GPU 0" in machine.run([*CLI, "doctor"]).stdout
    second_gpu = {"NULL_GPUS": 2, "LOCAL_RANK": 1, "RANK": 0, "WORLD_SIZE": 1}
    assert "compiled and ran a kernel on GPU 1" in machine.run([*CLI, "doctor"], **second_gpu).stdout
    command = [*deepspeed_command(2), "--module", "minimind_ds", "doctor"]
    assert "on 2 ranks" in machine.run(command, NULL_GPUS=2).stdout


def test_doctor_names_a_triton_that_cannot_compile(machine):
    fresh = {"TRITON_HOME": machine.folder, "TORCHINDUCTOR_CACHE_DIR": machine.folder / "inductor"}
    assert "cannot compile a kernel" in machine.run([*CLI, "doctor"], CC="/no/compiler", **fresh).stdout


def test_a_v100_is_told_which_torch_to_install(machine):
    path = fake_nvidia_smi(machine.folder, "Tesla V100-SXM2-16GB", "580.65.06", "7.0")
    for command, status in ((["doctor"], 1), (["train", *machine.flags("run")], 2)):
        result = machine.run([*CLI, *command], "v100", check=False, **path)
        assert result.returncode == status
        assert "has no kernels for the Tesla V100" in result.stdout
        assert "+cu126" in result.stdout


def test_an_old_driver_under_the_launcher_gets_our_message(machine):
    path = fake_nvidia_smi(machine.folder, "NVIDIA GeForce RTX 3090", "550.54.14", "8.6")
    result = machine.run([*deepspeed_command(1), SCRIPT, *machine.flags("run")], check=False, NULL_OLD_DRIVER=1, **path)
    assert "does not start with this driver" in result.stdout
    assert "+cu126" in result.stdout
    assert "Traceback" not in result.stdout


def test_fp32_stays_exact_in_an_image_that_turns_tf32_on(machine):
    program = """
import torch
from minimind_ds.runtime import device
print(torch.backends.cuda.matmul.allow_tf32, device.pick().type, torch.backends.cuda.matmul.allow_tf32)
"""
    output = machine.run([sys.executable, "-c", program], TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1).stdout
    assert output.splitlines()[-1] == "True cuda False"


def test_slurms_one_gpu_a_task_is_named(machine):
    slurm = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
    tasks = 'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!'
    assert "--gpus-per-node" in machine.run(["sh", "-c", tasks, "sh", *CLI, "doctor"], **slurm).stdout


@pytest.mark.parametrize("card", ["3090", "t4"])
def test_a_dry_run_of_gpu_check_with_its_peers(machine, card):
    bench = f"--data {machine.store} --model {machine.shallow_model} --tokens-per-step 4096 --micro-batch-sizes 8"
    bench += " --steps 1 --warm-up-steps 1"
    # The GPU tests run once. All that they compare is zero here, so only a failed assertion is forgiven.
    options = "-p rehearsal.no_numbers"
    if card == "t4":
        bench, options = f"{bench} --only eager grouped", "--collect-only"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={machine.folder}", f"BENCH={bench}"]
    track = f"--data {machine.store} --size short --tokens 20k --only minimind-ds" if card == "3090" else "--help"
    machine.run(command, card, NULL_GPUS=2, GPU_CHECK_SECONDS=2700, GPU_CHECK_TRACK=track, PYTEST_ADDOPTS=options)
    assert (machine.folder / "track.json").exists() == (card == "3090")
    table = json.loads((machine.folder / "bench.json").read_text())["suites"]["speed"]["table"]
    assert len(table) == (8 if card == "3090" else 3)
    assert all(row["tokens_per_second"] > 0 for row in table.values())
