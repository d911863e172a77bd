import contextlib
import shutil
import sys

import psutil
import pytest
from helpers import (
    CLI,
    DEEPSPEED,
    ROOT,
    SCRIPT,
    environment,
    fake_programs,
    flags,
    has_ended,
    metrics,
    run,
    saved_steps,
    sentences,
    started,
    started_ranks,
    status,
    train,
    wait_for,
    wait_for_step,
    write_jsonl,
)

from minimind_ds.cli.main import COMMANDS
from minimind_ds.runtime.launch_env import free_port

RUN = {"steps": 100_000, "warmup_steps": 0, "tokens_per_step": 256, "micro_batch_size": 2}


def test_the_script_under_torchrun(corpus, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    output = run([*launcher, SCRIPT, *flags(corpus, tmp_path / "run", stop_after=3, **RUN)]).stdout
    assert_ran_as_one_rank_would(corpus, tmp_path, output)


def test_the_script_under_deepspeed_and_the_end_of_that_launcher(corpus, tmp_path):
    """Ending the outer process must save, and leave no orphans."""
    out = tmp_path / "run"
    launcher = [*DEEPSPEED, "--num_gpus", 2, "--master_port", free_port()]
    with started([*launcher, SCRIPT, "--deepspeed", *flags(corpus, out, **RUN)]) as outer:
        wait_for_step(out, 3, outer)
        descendants = psutil.Process(outer.pid).children(recursive=True)
        sockets = [one for process in descendants for one in process.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        outer.terminate()
        wait_for(lambda: all(map(has_ended, descendants)), seconds=25)
        assert_ran_as_one_rank_would(corpus, tmp_path, outer.output())
    assert len(descendants) == 3
    assert status(out) == "paused"
    assert metrics(out, "step") == list(range(1, saved_steps(out)[-1] + 1))


def assert_ran_as_one_rank_would(corpus, folder, output):
    train(corpus, folder / "alone", stop_after=3, **RUN)
    assert metrics(folder / "run", "loss")[:3] == pytest.approx(metrics(folder / "alone", "loss"), abs=1e-5)
    assert output.count("8 rows a step = micro-batch 2 x accumulation 2 x ranks 2") == 1
    assert "DeepSpeed" in (folder / "run/logs/rank-0.log").read_text()
    assert (folder / "run/report.html").is_file()


def test_plain_python_needs_no_mpi_or_compiler_and_listens_on_loopback_only(corpus, tmp_path):
    env = environment(CXX="/no/compiler", TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor", DS_ACCELERATOR="cpu")
    command = [sys.executable, SCRIPT, *flags(corpus, tmp_path / "run", steps=10_000, compile=True)]
    with started(command, env, fresh=True) as job:
        wait_for_step(tmp_path / "run", 1, job)
        process = psutil.Process(job.pid)
        assert {connection.laddr.ip for connection in process.net_connections()} <= {"127.0.0.1", "::1"}
        assert not [library.path for library in process.memory_maps() if "mpi4py" in library.path]
        assert "going on uncompiled" in job.output()


def test_ranks_with_other_data_are_refused_in_one_message(tmp_path):
    for rank in range(2):
        write_jsonl(tmp_path / f"{rank}.jsonl", sentences(50, seed=rank))
    command = [
        "sh",
        "-c",
        f'exec "$@" --data {tmp_path}/$RANK.jsonl',
        "sh",
        *CLI,
        "train",
        *flags(None, tmp_path / "run"),
    ]
    with started_ranks(2, command) as ranks:
        assert [rank.wait(120) for rank in ranks] == [2, 2]
        output = "".join(rank.output() for rank in ranks)
    assert output.count("ranks 0 and 1 differ in data") == 1
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("statuses", "last"), [([0], 0), ([2], 2), ([75, 75, 75, 75, 0], 0), ([1, 137, 75, 1, 137, 1, 1], 1)]
)
def test_the_slurm_script_requeues_a_paused_run_and_a_few_times_a_failed_one(tmp_path, statuses, last):
    path = fake_programs(tmp_path, scontrol='echo "scontrol $*"', srun='printf "[%s]" "$@"; exit $STATUS')
    for number, trained in enumerate(statuses, 1):
        env = environment(SLURM_JOB_ID=7, SLURM_JOB_NODELIST="a", STATUS=trained, **path)
        result = run([ROOT / "launch/slurm.sbatch", "--out", "my run"], env=env, check=False, cwd=tmp_path)
        expected = (last, False) if number == len(statuses) else (0, True)
        assert (result.returncode, "scontrol requeue 7" in result.stdout) == expected
    assert "[train][--out][my run]" in result.stdout and "[--kill-on-bad-exit=0]" in result.stdout
    assert not list(tmp_path.glob(".minimind*"))


@pytest.fixture
def minimind_data(hub, corpus, chats):
    files = {"pretrain_t2t_mini.jsonl": corpus.read_bytes(), "sft_t2t_mini.jsonl": chats.read_bytes(), "dpo.jsonl": ""}
    for owner in ("jingyaogong", "gongjy"):
        hub.publish(f"{owner}/minimind_dataset", files)
    return hub


def test_the_3090_recipe_downloads_stops_on_a_signal_and_ends_in_a_gguf(minimind_data, tmp_path):
    small = "--max-seq-len 96 --micro-batch-size 2 --no-compile --report-to none"
    command = [ROOT / "launch/rtx3090.sh", tmp_path / "my model"]
    with started(command, environment(HUB="ms", PRETRAIN_FLAGS=f"{small} --model tiny --steps 10000")) as script:
        wait_for_step(tmp_path / "my model/pretrain", 2, script)
        script.terminate()
        assert script.wait(30) == 75
        assert [line.split()[0] for line in script.output().splitlines()[1:3]] == ["disk", "time"]
    length = len(metrics(tmp_path / "my model/pretrain")) + 2
    run(command, env=environment(HUB="ms", PRETRAIN_FLAGS=f"{small} --steps {length}", CHAT_FLAGS=f"{small} --steps 2"))
    assert minimind_data.downloads == ["pretrain_t2t_mini.jsonl", "sft_t2t_mini.jsonl"]
    assert (tmp_path / "my model/chat.gguf").read_bytes()[:4] == b"GGUF"
    assert (
        "<|im_start|>user\n{{ end }}{{ range $i, $message := .Messages }}"
        in (tmp_path / "my model/chat.Modelfile").read_text()
    )


def test_the_notebook_runs(minimind_data, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("--tokens 100M", "--steps 2 --model tiny --max-seq-len 96 --no-compile")
        cell.source = cell.source.replace("--tokens 30M", "--steps 2 --max-seq-len 96 --no-compile")
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, environment()[name])
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=240)
    shown = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "error" not in shown and (tmp_path / "runs/chat.gguf").read_bytes()[:4] == b"GGUF", shown


def test_the_3090_recipe_goes_on_through_dpo_and_grpo(corpus, tmp_path):
    path = fake_programs(tmp_path, **{"minimind-ds": 'echo "$@"'})
    variables = {"PAIRS": corpus, "PROMPTS": corpus, "REWARD": "answer think", "GRPO_FLAGS": "--steps 9", **path}
    lines = run([ROOT / "launch/rtx3090.sh", corpus, corpus, "my"], env=environment(**variables)).stdout.splitlines()
    assert lines[2:5] == [
        f"train --data {corpus} --init-from my/chat --out my/dpo",
        f"train --data {corpus} --reward answer think --init-from my/dpo --out my/grpo --steps 9",
        "export my/grpo --out my/grpo.gguf",
    ]


ENTRYPOINT = ROOT / "docker/entrypoint.sh"


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ([], {}, "[--num_gpus][1][--module][minimind_ds][demo]"),
        (["--data", "a b; $(c)"], {}, "[minimind_ds][train][--data][a b; $(c)]"),
        (["check", "x.json"], {}, "minimind-ds [check][x.json]"),
        (["echo", "anything"], {}, "anything"),
        *(([name, "x"], {}, f"[{name}]") for name in COMMANDS),
        (["serve", "run"], {}, "minimind-ds [serve][--host][0.0.0.0][run]"),
        (["train"], {"CUDA_VISIBLE_DEVICES": "GPU-1a2b"}, "minimind-ds [train]"),
        (["train"], {"CUDA_VISIBLE_DEVICES": "MIG-1a,MIG-2b", "NUM_GPUS": 2}, "[--nproc-per-node][2][--module]"),
        (["train"], {"NNODES": 2, "NODE_RANK": 1, "MASTER_ADDR": "a"}, "[--no_ssh][--node_rank][1][--master_addr][a]"),
        (["train"], {"NNODES": 2, "NODE_RANK": 2, "MASTER_ADDR": "a"}, "NODE_RANK must be from 0 to 1"),
        (["train"], {"NNODES": 2}, "MASTER_ADDR must name"),
    ],
)
def test_the_entrypoint_routes_its_arguments(tmp_path, arguments, variables, expected):
    path = fake_programs(
        tmp_path, **dict.fromkeys(("deepspeed", "torchrun", "minimind-ds"), 'echo -n "${0##*/} "; printf "[%s]" "$@"')
    )
    result = run(
        [ENTRYPOINT, *arguments], env=environment(**{"NUM_GPUS": 1} | path | variables), cwd=tmp_path, check=False
    )
    assert expected in result.stdout
    assert result.returncode == (2 if "must" in expected else 0)


def test_stopping_the_entrypoint_saves_before_it_ends(corpus, tmp_path):
    env = environment(NUM_GPUS=2, MASTER_PORT=free_port())
    with started([ENTRYPOINT, *flags(corpus, tmp_path / "run", steps=10_000)], env, cwd=tmp_path) as container:
        wait_for_step(tmp_path / "run", 2, container)
        descendants = psutil.Process(container.pid).children(recursive=True)
        try:
            container.terminate()
            assert container.wait(30) == 75
            assert (tmp_path / f"run/checkpoints/step-{len(metrics(tmp_path / 'run'))}").is_dir()
        finally:
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize(
    "command",
    [
        "hadolint docker/Dockerfile",
        "actionlint .github/workflows/zero-configs.yml",
        "docker-compose -f docker/compose.yaml config --quiet",
    ],
)
def test_the_linters_of_the_deployment_files(command):
    env = environment(DATA_DIR="/data")
    if not shutil.which(command.split()[0], path=env["PATH"]):
        pytest.skip(f"needs {command.split()[0]}")
    assert not run(command.split(), env=env, cwd=ROOT).stdout
