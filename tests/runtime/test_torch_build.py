import sys

import pytest
from helpers import ROOT, environment, fake_nvidia_smi, run

from minimind_ds.errors import InputError
from minimind_ds.runtime.torch_build import Gpu, choose_build, has_kernels_for, installed_gpus

V100, T4, RTX_3090, H100, RTX_5090 = (7, 0), (7, 5), (8, 6), (9, 0), (12, 0)


@pytest.mark.parametrize(
    ("driver", "cards", "requirement"),
    [
        (0, [], "torch==2.13.0"),
        (580, [RTX_3090], "torch==2.13.0"),
        (590, [T4, RTX_5090], "torch==2.13.0"),
        (550, [RTX_3090], "torch==2.13.0+cu126"),
        (525, [H100], "torch==2.13.0+cu126"),
        (580, [V100], "torch==2.13.0+cu126"),
        (580, [RTX_3090, V100], "torch==2.13.0+cu126"),
        (575, [RTX_5090], "torch==2.11.0+cu128"),
    ],
)
def test_the_build_follows_the_driver_and_the_cards(driver, cards, requirement):
    assert choose_build([Gpu("card", driver, card) for card in cards]).pip_arguments()[0] == requirement


@pytest.mark.parametrize(("driver", "cards"), [(470, [RTX_3090]), (550, [RTX_5090]), (580, [V100, RTX_5090])])
def test_a_machine_that_no_build_suits_is_refused(driver, cards):
    with pytest.raises(InputError, match=f"with driver {driver}.*DS_ACCELERATOR=cpu"):
        choose_build([Gpu("card", driver, card) for card in cards])


def test_without_a_gpu_the_build_is_the_tested_one():
    assert choose_build([]).pip_arguments()[0] in (ROOT / "constraints.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("card", "runs"), [(V100, False), (T4, True), ((8, 9), True), ((11, 0), False), ((13, 0), True)]
)
def test_which_cards_a_build_has_kernels_for(card, runs):
    assert has_kernels_for(["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"], card) == runs


@pytest.mark.parametrize(
    ("driver", "capability", "found"),
    [
        ("550.54.14", "8.6", [Gpu("A, B", 550, (8, 6))]),
        ("470.82", 'Field "compute_cap" is not a valid field to query.', [Gpu("A, B", 470, (0, 0))]),
        ("has failed", "", []),
    ],
)
def test_nvidia_smi_is_read(tmp_path, monkeypatch, driver, capability, found):
    monkeypatch.setenv("PATH", fake_nvidia_smi(tmp_path, "A, B", driver, capability)["PATH"])
    assert installed_gpus() == []  # the tests ask for the CPU
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert installed_gpus() == found


def test_the_choice_needs_no_installed_package_and_takes_a_mirror(tmp_path):
    path = fake_nvidia_smi(tmp_path, "Tesla V100", "535.1", "7.0")
    env = environment(DS_ACCELERATOR="", CUDA_VISIBLE_DEVICES=0, TORCH_INDEX_URL="mirror", **path)
    printed = run([sys.executable, "-S", "-m", "minimind_ds.runtime.torch_build"], env=env).stdout
    assert printed == "torch==2.13.0+cu126 --index-url mirror\n"
