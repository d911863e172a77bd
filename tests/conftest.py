import gc
import itertools
import json
import os

import loopback_hub
import pytest
import torch
from helpers import (
    SHORT_TOOL,
    built_once,
    conversations,
    metrics,
    pairs,
    sentences,
    train,
    with_calculator,
    write_jsonl,
)
from hypothesis import settings

from minimind_ds.cli.main import dispatch
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.data.tokenize.tokenizer_training import train_tokenizer
from minimind_ds.generation.decoding import Batch

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu, and only those")


def pytest_configure(config):
    # The second spares Inductor a trial of each vector instruction set, in a process of its own.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")
    gc.set_threshold(200_000)
    config.option.gpu = config.option.gpu or config.option.markexpr == "gpu"
    if not config.option.gpu:  # the others start more ranks than a machine has GPUs
        os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if bool(item.get_closest_marker("gpu")) == config.option.gpu]


def pytest_collection_finish():
    gc.freeze()  # ZeRO-3 collects garbage at each start, which otherwise walks all that was imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ.update(XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "text.jsonl", sentences(200))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "chats.jsonl", conversations(120))


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(sentences(200), 400)


@pytest.fixture(scope="session")
def byte_level_tokenizer(tmp_path_factory):
    """Made like MiniMind's: byte-level BPE, with three special tokens and plain added ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    engine = Tokenizer(models.BPE())
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=specials, initial_alphabet=alphabet)
    engine.train_from_iterator(sentences(200), trainer)
    engine.add_tokens(["<think>", "</think>"])
    folder = tmp_path_factory.mktemp("byte-level")
    engine.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="session")
def trained_run(corpus, tmp_path_factory):
    """Trained until its greedy continuations are decided by a wide margin."""

    def build(folder):
        train(corpus, folder / "run", steps=60, lr=2e-2, eval_every=20, log_samples=True)

    return built_once(tmp_path_factory, "trained", build) / "run"


@pytest.fixture
def brief_replies(monkeypatch):
    """Whatever the model would write, its fourth token ends the reply. So none is cut off."""
    append = Batch._append

    def scripted(batch, draft, new):
        stops = batch._decoder.stop_ids
        append(batch, draft, [[min(stops), 0.0]] if stops and len(draft.written) >= 3 else new)

    monkeypatch.setattr(Batch, "_append", scripted)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its output, parsed if --json was given. None is any status."""

    def call(*words, status=0):
        capsys.readouterr()
        assert status in (dispatch(list(map(str, words))), None)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in words else output

    return call


@pytest.fixture(scope="session")
def tool_files(tmp_path_factory):
    """`run` calls the calculator for each of 16 sums, and then gives the result two times in three, and else none.

    It is trained until it has learnt exactly that. In `prompts.jsonl`, the four doubles have a wrong right answer.
    `first.jsonl` and `last.jsonl` are its halves.
    """
    sums = list(itertools.product(range(1, 5), repeat=2))

    def build(folder):
        shrug = {"role": "assistant", "content": "It is odd."}
        chats = [with_calculator(a, b) for a, b in sums]
        records = [
            {"messages": one, "tools": [SHORT_TOOL]} for chat in chats for one in (chat, chat, [*chat[:-1], shrug])
        ]
        data = write_jsonl(folder / "chats.jsonl", records)
        for steps in range(250, 2000, 100):
            train(data, folder / "run", valid=data, steps=steps, lr=1e-2, max_seq_len=128, tokens_per_step=1024)
            words = ["generate", folder / "run", "--temperature", 0, "--max-new-tokens", 70]
            asked = write_jsonl(
                folder / "asked.jsonl", [{"messages": chat[:1], "tools": [SHORT_TOOL]} for chat in chats]
            )
            out = folder / f"replies-{steps}.jsonl"
            dispatch(list(map(str, [*words, "--data", asked, "--tools", "calculator", "--out", out])))
            written = [json.loads(line)["messages"][-1] for line in out.read_text().splitlines()]
            if written == [chat[-1] for chat in chats] and max(metrics(folder / "run", "loss")[-5:]) < 0.03:
                break
        else:
            pytest.fail("the model did not learn its part")

        # As MiniMind's agent records: the tools are on the system message, and the last reply is a placeholder.
        system = {"role": "system", "content": "", "tools": json.dumps([SHORT_TOOL])}
        placeholder = {"role": "assistant", "content": "空"}
        prompts = [
            {"conversations": [system, with_calculator(a, b)[0], placeholder], "gt": [str(99 if a == b else a + b)]}
            for a, b in sums
        ]
        for name, some in (("prompts", prompts), ("first", prompts[:8]), ("last", prompts[8:])):
            write_jsonl(folder / f"{name}.jsonl", some)

    return built_once(tmp_path_factory, "tools", build)


@pytest.fixture(scope="session")
def stage_files(corpus, chats, trained_run, tmp_path_factory):
    """A folder with what the later stages start from and train on. tests/stages.py has their flags."""
    return built_once(tmp_path_factory, "stages", lambda folder: _write_stage_files(folder, chats, trained_run))


def _write_stage_files(folder, chats, trained_run):
    train(chats, folder / "chat", init_from=trained_run, model=None, steps=30, lr=1e-2, max_seq_len=96)
    train(chats, folder / "teacher", init_from=folder / "chat", model=None, steps=10, lr=1e-2, max_seq_len=96)
    write_jsonl(folder / "text.jsonl", sentences(40, seed=1))
    write_jsonl(folder / "chats.jsonl", conversations(24, seed=1))
    write_jsonl(folder / "pairs.jsonl", pairs(24))
    prompts = [{"prompt": text, "level": number % 3} for number, text in enumerate(sentences(24, longest=5))]
    write_jsonl(folder / "prompts.jsonl", prompts)
    (folder / "rewards.py").write_text(
        "def odd(completion_ids, level, **others):\n"
        "    return [sum(ids) % 5 + bonus for ids, bonus in zip(completion_ids, level)]\n"
    )
    (folder / "pretrained").symlink_to(trained_run)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Both hubs, on loopback. Their clients read the environment only once, so their settings are patched too."""
    from huggingface_hub import constants, file_download
    from modelscope_hub.config import set_default_config

    with loopback_hub.serving() as server:
        variables = server.variables(tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": variables["HF_HUB_CACHE"],
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        template = "HUGGINGFACE_CO_URL_TEMPLATE"  # older releases have a copy of it
        monkeypatch.setattr(file_download, template, getattr(constants, template), raising=False)
        set_default_config(None)
        yield server
    set_default_config(None)
