import json
import random
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from helpers import final_weights, lively, metrics, sentences, train
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from minimind_ds.config.replies import Sampling
from minimind_ds.data.tokenize.new_tokens import with_new_tokens
from minimind_ds.data.tokenize.tokenizer_files import load_tokenizer
from minimind_ds.errors import InputError
from minimind_ds.generation.loaded_model import LoadedModel
from minimind_ds.model.folder import open_model, write_model_folder
from minimind_ds.model.hf_config import to_config
from minimind_ds.model.presets import PRESETS

TEXTS = [
    "你好，世界！模型 学习",
    "def f(x):\n\treturn  x + 1  # the model\n\n",
    "<|im_start|>user\nthe row<|im_end|>\n",
]


def test_transformers_loads_the_model_folder_as_it_is(trained_run, corpus, cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    ours = LoadedModel(str(trained_run))
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained_run / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(trained_run / "model")
    for text in TEXTS:
        assert tokenizer(text).input_ids == ours.tokenizer.with_specials.encode(text).ids
        assert tokenizer.decode(tokenizer(text).input_ids) == text
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == ours.tokenizer.eos_id
    prompt = tokenizer("<|im_start|>the model", return_tensors="pt")
    written = tokenizer.decode(model.generate(**prompt, max_new_tokens=9, do_sample=False)[0], skip_special_tokens=True)
    assert (
        cli("generate", trained_run, "--prompt", "the model", "--temperature", 0, "--max-new-tokens", 9)
        == written + "\n"
    )

    texts = sentences(5, seed=3, longest=8)
    (tmp_path / "valid.txt").write_text("\n".join(texts))
    documents = [tokenizer(f"<|im_start|>{text}<|im_end|>", return_tensors="pt").input_ids for text in texts]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in documents)
    figures = cli("eval", trained_run, "--data", tmp_path / "valid.txt", "--json")
    assert figures["loss"] * figures["tokens"] == pytest.approx(nats, rel=1e-5)
    assert figures["bits_per_byte"] == pytest.approx(nats / 0.693147 / len("".join(texts).encode()), rel=1e-5)


def test_a_checkpoint_exports_in_a_chosen_dtype_and_nothing_is_overwritten(trained_run, cli, tmp_path):
    checkpoint = trained_run / "checkpoints/step-40"
    cli("export", checkpoint, "--out", tmp_path / "model", "--dtype", "bf16")
    assert {tensor.dtype for tensor in final_weights(tmp_path).values()} == {torch.bfloat16}
    with pytest.raises(InputError, match="exists"):
        cli("export", checkpoint, "--out", tmp_path / "model")


@pytest.mark.parametrize("name", ["model", "a.pth", "a.gguf"])
def test_the_same_export_again_does_nothing_and_another_is_refused(trained_run, cli, tmp_path, name):
    def files():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}

    cli("export", trained_run, "--out", tmp_path / name, "--dtype", "f32")
    before = files()
    assert "holds this export already" in cli("export", trained_run, "--out", tmp_path / name, "--dtype", "f32")
    with pytest.raises(InputError, match="exists, and is not this export"):
        cli("export", trained_run, "--out", tmp_path / name, "--dtype", "f16")
    assert files() == before


def test_a_pth_goes_out_and_comes_back_with_its_tokenizer(corpus, cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(to_config(replace(PRESETS["tiny"], heads=8, head_dim=4))))
    train(corpus, tmp_path / "run", model=tmp_path / "config.json", steps=2)
    assert "no upstream release" in cli("export", tmp_path / "run", "--out", tmp_path / "a.pth", "--dtype", "f32")
    assert "lm_head.weight" in torch.load(tmp_path / "a.pth", weights_only=True)
    with pytest.raises(InputError, match="--tokenizer"):
        train(corpus, tmp_path / "from-pth", model=None, init_from=tmp_path / "a.pth")
    train(corpus, tmp_path / "from-pth", model=None, init_from=tmp_path / "a.pth", tokenizer=tmp_path / "run", steps=1)
    train(corpus, tmp_path / "from-run", model=None, init_from=tmp_path / "run", steps=1)
    assert metrics(tmp_path / "from-pth", "loss") == metrics(tmp_path / "from-run", "loss")


needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on PATH")


def llama(program, gguf, text, *options):
    command = [program, "-m", gguf, "-p", text, "--no-escape", *options]
    # On a busy machine llama.cpp may exit before its printing thread has written the last line.
    for _ in range(50):
        printed = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
        if printed.endswith(b"\n"):
            break
    return printed.decode()


@needs_llama_cpp
@pytest.mark.parametrize(("digits", "ignore_merges"), [("{1,3}", True), ("", False)], ids=["Llama 3", "Qwen2"])
def test_llama_cpp_splits_words_as_these_tokenizers_do(digits, ignore_merges, tmp_path, cli):
    text = "I'LL pay $1234567, they've said:\r\n\n  2026年，你好！ (the model)\tunmerged   x"
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
    splitter = pre_tokenizers.Split(Regex(words + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    engine = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    engine.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.ByteLevel(False, use_regex=False)])
    engine.decoder = decoders.ByteLevel()
    specials, alphabet = ["<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=specials, initial_alphabet=alphabet)
    engine.train_from_iterator([text.replace("unmerged", "")], trainer)
    spec = json.loads(engine.to_str())
    spec["model"]["vocab"]["ĉunmerged"] = engine.get_vocab_size()  # Llama 3 has words that no merge makes
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = load_tokenizer(tmp_path)
    (tmp_path / "model").mkdir()
    write_model_folder(tmp_path / "model", PRESETS["tiny"], lively(PRESETS["tiny"]), tokenizer, [1], {})

    cli("export", tmp_path / "model", "--out", tmp_path / "model.gguf")
    ids = json.loads(llama("llama-tokenize", tmp_path / "model.gguf", text, "--ids", "--no-bos"))
    assert ids == tokenizer.encode(text)
    assert (engine.get_vocab_size() in ids) == ignore_merges


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["tokenizer", "byte_level_tokenizer"])
def test_llama_cpp_gives_the_same_ids_for_added_tokens(request, kind, cli, tmp_path):
    chance = random.Random(0)
    words = ["".join(chance.choices("床前明月光模型学习привет", k=chance.randint(1, 5))) for _ in range(40)]
    texts = ["".join(chance.choices([*words, *" ，\n", " the", "  "], k=60)) for _ in range(40)]
    tokenizer = with_new_tokens(request.getfixturevalue(kind), texts[:30], 100)
    shape = PRESETS["tiny"].with_vocabulary(tokenizer.size)
    (tmp_path / "model").mkdir()
    write_model_folder(tmp_path / "model", shape, lively(shape), tokenizer, [1], {})
    cli("export", tmp_path / "model", "--out", tmp_path / "model.gguf")
    text = "".join([*texts, *TEXTS])
    ids = json.loads(llama("llama-tokenize", tmp_path / "model.gguf", text, "--ids", "--no-bos"))
    assert ids == tokenizer.with_specials.encode(text).ids


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama, our tokenizer", "qwen3, a tokenizer.json"])
def test_llama_cpp_gives_the_same_ids_and_greedy_continuation(
    family, trained_run, corpus, byte_level_tokenizer, cli, tmp_path
):
    if family.startswith("qwen3"):
        byte_level_tokenizer.save(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(to_config(replace(PRESETS["tiny"], architecture="qwen3"))))
        trained_run = train(corpus, tmp_path / "run", model=tmp_path, tokenizer=tmp_path, steps=60, lr=2e-2).out
    ours = LoadedModel(str(trained_run))

    for dtype in ("f16", "q8_0"):
        gguf = tmp_path / f"{dtype}.gguf"
        cli("export", trained_run, "--out", gguf, "--dtype", dtype)
        wanted = "".join(ours.continue_text("the model", Sampling(max_new_tokens=12, temperature=0)))
        assert len(wanted) > 20
        got = llama(
            "llama-completion",
            gguf,
            "the model",
            "-n",
            "12",
            "--temp",
            "0",
            "-c",
            "64",
            "-t",
            "1",
            "--no-display-prompt",
        )
        assert got.rstrip("\n") == wanted
    for text in TEXTS:
        assert (
            json.loads(llama("llama-tokenize", gguf, text, "--ids", "--no-bos"))
            == ours.tokenizer.with_specials.encode(text).ids
        )
    assert (tmp_path / "q8_0.Modelfile").read_text().startswith('FROM "./q8_0.gguf"')


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_gguf_of_anothers_base_model_follows_its_tokenizer(trained_run, tmp_path, cli, adds_bos):
    gguf = pytest.importorskip("gguf")
    folder = shutil.copytree(trained_run / "model", tmp_path / "model")
    for name, dropped in (("config.json", "minimind_ds"), ("tokenizer_config.json", "chat_template")):
        values = json.loads((folder / name).read_text()) | {"add_bos_token": adds_bos}
        del values[dropped]
        (folder / name).write_text(json.dumps(values))
    cli("export", folder, "--out", tmp_path / "a.gguf")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert fields["tokenizer.ggml.add_bos_token"].contents() == adds_bos
    assert "tokenizer.chat_template" not in fields


def test_a_modelfile_follows_its_gguf_unless_it_was_edited(stage_files, cli, tmp_path):
    def export(model):
        (tmp_path / "m.gguf").unlink(missing_ok=True)
        return cli("export", stage_files / model, "--out", tmp_path / "m.gguf")

    export("pretrained")
    assert export("chat").endswith("m.Modelfile\n")
    assert "PARAMETER stop" in (tmp_path / "m.Modelfile").read_text()
    edited = "SYSTEM mine\n" + (tmp_path / "m.Modelfile").read_text()
    (tmp_path / "m.Modelfile").write_text(edited)
    said = export("pretrained")
    assert "m.Modelfile was edited" in said and said.endswith("m.2.Modelfile\n")
    assert (tmp_path / "m.Modelfile").read_text() == edited
    assert "PARAMETER stop" not in (tmp_path / "m.2.Modelfile").read_text()


def test_a_pth_says_what_is_assumed_of_it(trained_run, cli, tmp_path):
    cli("export", trained_run, "--out", tmp_path / "a.pth")
    assert "8 attention heads" in open_model(tmp_path / "a.pth").caveat


def test_a_gated_model_gets_the_advice_that_helps(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def gated(*arguments, **options):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    with pytest.raises(InputError, match=r"Accept its licence.*HF_TOKEN"):
        open_model("owner/gated")
