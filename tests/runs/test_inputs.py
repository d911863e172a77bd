"""What a run is given, and what it says when that is not what it seems."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import conversations, metrics, pairs, resolved, sentences, train, write_jsonl
from stages import stage_flags

from minimind_ds.data.sample.mixture import SOURCE_STRIDE
from minimind_ds.data.sample.packing import EXAMPLE
from minimind_ds.errors import InputError
from minimind_ds.generation.decoding import Batch
from minimind_ds.model import folder
from minimind_ds.model.folder import TEMPLATES, open_model
from minimind_ds.run_files import read_run

DISTINCT = [f"{text} {number}" for number, text in enumerate(sentences(300, seed=3, longest=9))]


def test_no_held_out_document_has_a_copy_in_training(tmp_path):
    warnings = " ".join(resolved(write_jsonl(tmp_path / "a.jsonl", DISTINCT * 2), tmp_path / "run").data.warnings)
    assert "(100%) have an exact copy" in warnings and "too little data to hold any out" in warnings


def test_a_file_that_alternates_has_both_kinds_held_out(tmp_path):
    texts = [f"{'word' if number % 2 else '文字'} {number}" for number in range(2000)]
    (held_out,) = resolved(write_jsonl(tmp_path / "both.jsonl", texts), tmp_path / "run").config.held_out.values()
    assert len(held_out) == 40 and 12 < sum(number % 2 for number in held_out) < 28


def test_what_a_validation_set_shares_with_the_training_data_is_left_out(tmp_path):
    data, valid = write_jsonl(tmp_path / "a.jsonl", DISTINCT[:250]), write_jsonl(tmp_path / "b.jsonl", DISTINCT[200:])
    found = resolved(data, tmp_path / "run", valid=valid).data
    assert found.valid.ids(np.arange(found.valid.count)).tolist() == list(range(50, 100))
    assert "50 of 100 examples of --valid also occur in the training data" in found.notes[0]
    assert not resolved(data, tmp_path / "run", valid=data).config.valid_fingerprint
    mixed = resolved([data, valid], tmp_path / "run", data_weights=[1, 1]).data
    assert "have an exact copy in the training data" in " ".join(mixed.warnings + mixed.notes)


def test_prompts_that_are_trained_on_are_left_out_of_the_validation_set(stage_files, tmp_path):
    options = stage_flags("grpo", stage_files)
    valid = tmp_path / "valid.jsonl"
    valid.write_text(options["data"].read_text() + '{"prompt": "new", "level": 0}\n')
    assert resolved(out=tmp_path / "run", **options, valid=valid).data.valid.count == 1


@pytest.mark.parametrize("kind", ["chats", "pairs", "prompts"])
def test_rows_grow_to_fit_the_data_and_short_ones_are_refused(stage_files, tmp_path, kind):
    long = [f"{number} {'a row ' * 1200}" for number in range(10)]
    records, flags = {
        "chats": ([{"question": "the", "answer": text} for text in long], {}),
        "pairs": ([{"prompt": "the", "chosen": text, "rejected": f"no {text}"} for text in long], {}),
        "prompts": ([{"prompt": text} for text in long], {"reward": "think"}),
    }[kind]
    options = {"data": write_jsonl(tmp_path / "a.jsonl", records), "out": tmp_path / "run", **flags}
    options |= {"init_from": stage_files / "chat", "model": None}
    spec = resolved(**options, max_seq_len=None)
    assert spec.config.max_seq_len > 2048 and not [note for note in spec.data.warnings if "--max-seq-len" in note]
    with pytest.raises(InputError, match=rf"would lose \d+% .* Give --max-seq-len {spec.config.max_seq_len}\."):
        resolved(**options, max_seq_len=1024)
    if kind != "prompts":
        assert "--max-seq-len 1024 cuts" in resolved(**options, max_seq_len=1024, skip_bad=True).data.warnings[0]


def test_a_tiny_source_is_packed_once_for_many_passes(corpus, tmp_path, cli, monkeypatch):
    from minimind_ds.data.sample import mixture

    calls, pack = [], mixture.pack
    monkeypatch.setattr(mixture, "pack", lambda *arguments: calls.append(1) or pack(*arguments))
    one = write_jsonl(tmp_path / "one.jsonl", conversations(1))
    cli("plan", "--data", corpus, one, "--data-weights", "90%", "10%", "--model", "tiny", "--json")
    assert 0 < len(calls) < 1000  # for some 100,000 passes


def test_a_resume_from_another_model_is_refused(corpus, stage_files, tmp_path):
    options = {"steps": 3, "model": None}
    train(corpus, tmp_path, init_from=stage_files / "chat", stop_after=1, **options)
    with pytest.raises(InputError, match="other initial weights"):
        train(corpus, tmp_path, init_from=stage_files / "pretrained/best", **options)
    with pytest.raises(InputError, match="--out and --init-from are both"):
        train(corpus, tmp_path, init_from=tmp_path, **options)


@pytest.mark.parametrize(("stage", "row_length"), [("dpo", 2048), ("lora", 48), ("grpo", 40)])
def test_the_context_is_the_bases_unless_longer_segments_were_trained(stage_files, tmp_path, stage, row_length):
    train(out=tmp_path, **stage_flags(stage, stage_files) | {"max_seq_len": row_length, "steps": 1}, skip_bad=True)
    assert open_model(tmp_path).context_length == open_model(stage_files / "chat").context_length


def test_a_fixed_step_that_leaves_too_few_steps_is_named(chats, trained_run, tmp_path, capsys):
    train(chats, tmp_path, init_from=trained_run, max_seq_len=512, deepspeed_config="zero2_rtx3090.json")
    assert "leave this run only 1, and fine-tuning needs about 40" in capsys.readouterr().err


def test_weights_share_out_pairs_and_not_their_tokens(stage_files, tmp_path):
    long = [pair | {"rejected": f"{pair['rejected']} {'next row ' * 15}"} for pair in pairs(60, seed=2)]
    data = [stage_files / "pairs.jsonl", write_jsonl(tmp_path / "long.jsonl", long)]
    options = stage_flags("dpo", stage_files) | {"data": data, "data_weights": [1, 1], "max_seq_len": 256}
    spec = resolved(out=tmp_path, **options)
    assert np.mean(spec.sampler.window(0, 0).pieces[:, EXAMPLE] >= SOURCE_STRIDE) == pytest.approx(0.5, abs=0.01)


def test_pairs_that_are_alike_after_the_cut_are_dropped_and_counted(stage_files, tmp_path, capsys):
    alike = {"prompt": "the", "chosen": "a row " * 60 + "x", "rejected": "a row " * 60 + "def"}
    data = write_jsonl(tmp_path / "a.jsonl", [*pairs(9), alike])
    spec = resolved(out=tmp_path / "run", **stage_flags("dpo", stage_files) | {"data": data}, skip_bad=True)
    assert "drops 1 whose sides differ only after the cut" in spec.data.warnings[0]


def test_a_teacher_of_shorter_rows_and_one_that_is_gone(stage_files, tmp_path, capsys):
    teacher = shutil.copytree(stage_files / "pretrained/model", tmp_path / "teacher")
    options = stage_flags("distillation", stage_files) | {"teacher": teacher}
    with pytest.raises(InputError, match="past the 32 positions that the teacher was trained on"):
        resolved(out=tmp_path / "run", **options | {"max_seq_len": 96})
    train(out=tmp_path / "run", **options | {"max_seq_len": None}, stop_after=1)
    assert read_run(tmp_path / "run")["settings"]["max_seq_len"] == 32
    shutil.rmtree(teacher)
    with pytest.raises(InputError, match="A run needs its teacher to the end"):
        train(out=tmp_path / "run", **options)


@pytest.mark.parametrize(
    "record",
    [
        {"question": "the", "answer": " "},
        {"question": "the", "answer": float("nan")},
        {"question": "the", "golden": 4},
        {"conversations": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "无"}]},
    ],
)
def test_a_prompt_without_an_answer_is_named(stage_files, tmp_path, record):
    data = write_jsonl(tmp_path / "a.jsonl", [{"Question": "row", "Answer": 4}, record])
    with pytest.raises(InputError, match=r"line 2: --reward answer needs the right answer.*--reply-template"):
        train(out=tmp_path / "run", **stage_flags("grpo", stage_files) | {"data": data, "reward": "answer"})


def test_the_reply_template_names_the_answers_field(stage_files, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": "the", "golden": 4}])
    options = {"data": data, "reward": "answer", "reply_template": "{golden}"}
    spec = resolved(out=tmp_path / "run", **stage_flags("grpo", stage_files) | options)
    assert spec.data.sources[0].train.record(0).columns["gt"] == "4"


def test_a_rollout_that_runs_out_of_memory_samples_fewer_at_once(stage_files, tmp_path, monkeypatch, capsys):
    train(out=tmp_path / "roomy", **stage_flags("grpo", stage_files))
    advance = Batch.advance

    def tight(batch):
        if len(batch.sequences) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return advance(batch)

    monkeypatch.setattr(Batch, "advance", tight)
    train(out=tmp_path / "tight", **stage_flags("grpo", stage_files))
    assert "out of memory: sampling 3 replies at once" in capsys.readouterr().err
    assert metrics(tmp_path / "tight", "reward") == metrics(tmp_path / "roomy", "reward")


def test_an_unfinished_run_is_named_wherever_it_is_used(corpus, tmp_path, capsys):
    from minimind_ds.cli.main import dispatch

    run = str(tmp_path / "run")
    train(corpus, run, steps=9, stop_after=1)
    for command in (
        ["export", run, "--out", str(tmp_path / "exported")],
        ["eval", run, "--data", str(corpus)],
        ["generate", run, "--max-new-tokens", "1", "--prompt", "\x1b[2J"],
    ):
        dispatch(command)
        screen = capsys.readouterr()
        assert "has not finished" in screen.err
    assert screen.out.startswith("\\x1b[2J")


def test_the_screen_has_one_total_and_says_what_is_held_out(chats, trained_run, tmp_path, capsys):
    train(chats, tmp_path, init_from=trained_run, max_seq_len=64)
    screen = capsys.readouterr().out
    assert "2 conversations for validation" in screen
    totals = {line.split()[1].partition("/")[2] for line in screen.splitlines() if line.startswith("step")} - {""}
    assert totals == {str(read_run(tmp_path)["step"])}


def test_a_tokenizer_without_bos_separates_documents_as_qwen_does(byte_level_tokenizer, corpus, tmp_path, cli):
    byte_level_tokenizer.save(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"bos_token": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    [shown] = cli("prepare", corpus, "--tokenizer", tmp_path, "--show", 1, "--json")["samples"]
    assert shown.count("<|endoftext|>") == 2 and "<|im_" not in shown
    train(corpus, tmp_path / "run", tokenizer=tmp_path, steps=1)
    assert json.loads((tmp_path / "run/model/tokenizer_config.json").read_text())["bos_token"] is None


def test_a_qwen2_config_with_our_tokenizer_is_refused(corpus, trained_run, tmp_path):
    config = json.loads((trained_run / "model/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen2"}))
    with pytest.raises(InputError, match="Qwen2's own tokenizer class"):
        resolved(corpus, tmp_path / "run", model=tmp_path / "config.json")


def test_adapters_that_we_cannot_read_get_the_true_cause(stage_files, tmp_path):
    from safetensors.torch import load_file, save_file

    torch.save({"model.layers.0.self_attn.q_proj.lora.A.weight": torch.zeros(8, 32)}, tmp_path / "lora_512.pth")
    with pytest.raises(InputError, match="LoRA"):
        open_model(tmp_path / "lora_512.pth")
    train(out=tmp_path / "run", **stage_flags("lora", stage_files))
    file = tmp_path / "run/adapter/adapter_model.safetensors"
    extra = {"base_model.model.lm_head.lora_A.weight": (4, 32), "base_model.model.lm_head.lora_B.weight": (512, 4)}
    save_file(load_file(file) | {name: torch.ones(size) for name, size in extra.items()}, file)
    (file.parent / "checksums.json").unlink()
    with pytest.raises(InputError, match="lm_head"):
        open_model(file.parent).weights()


def test_the_starting_model_is_opened_and_hashed_once(stage_files, tmp_path, monkeypatch):
    hashed, digest = [], folder.file_digest
    monkeypatch.setattr(folder, "file_digest", lambda path: hashed.append(path) or digest(path))
    train(out=tmp_path, **stage_flags("dpo", stage_files))
    assert hashed.count(stage_files / "chat/model/model.safetensors") == 1


def test_rows_grow_for_long_validation_replies_but_not_for_one_huge_record(trained_run, tmp_path, cli):
    short = [{"question": f"{number}", "answer": "row"} for number in range(200)]
    long = write_jsonl(tmp_path / "long.jsonl", [{"question": "Go on.", "answer": "row " * 1500}])
    data, options = write_jsonl(tmp_path / "a.jsonl", short), {"init_from": trained_run, "max_seq_len": None}
    assert resolved([data, long], tmp_path / "run", **options).config.max_seq_len == 1024
    assert resolved(data, tmp_path / "run", valid=long, **options).config.max_seq_len > 1024
    with pytest.raises(InputError, match="would lose"):
        cli("eval", trained_run, "--data", long, "--max-seq-len", 64)


def test_a_model_remembers_only_its_own_templates(corpus, chats, tmp_path):
    train(corpus, tmp_path / "first", steps=1, text_field="text")
    train(chats, tmp_path / "second", steps=1, init_from=tmp_path / "first", max_seq_len=96)
    assert [TEMPLATES in open_model(tmp_path / name / "model").trained for name in ("first", "second")] == [True, False]
