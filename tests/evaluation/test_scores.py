import json

import pytest
from helpers import write_jsonl

from minimind_ds.cli.main import dispatch
from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.choices import Item, read_items
from minimind_ds.errors import InputError, RunError

QUESTION = Item("2 + 2?", ["3", "4", "0"], 1)


@pytest.mark.parametrize(
    ("record", "item"),
    [
        ({"question": "2 + 2?", "choices": ["3", "4", "0"], "answer": 1}, QUESTION),
        ({"question": "2 + 2?", "options": [3, 4, 0], "answer": "4"}, QUESTION),
        ({"Question": "2 + 2?", "A": "3", "B": "4", "C": 0, "Answer": "B"}, QUESTION),
        ({"question": "2 + 2?", "choices": ["3", "4", "0"], "answer": 1.0}, QUESTION),
        ({"question": "2 + 2?", "choices": ["3", "4", "0"], "answer": "b"}, QUESTION),
        ({"question": "Type?", "A": "O", "B": "A", "C": "B", "answer": "B"}, Item("Type?", ["O", "A", "B"], 1)),
        ({"sentence_good": "It is.", "sentence_bad": "It are."}, Item("", ["It are.", "It is."], 1)),
        (
            {"premise": "他笑了。", "choice1": "他高兴。", "choice2": "他难过。", "question": "cause", "label": 0},
            Item("", ["他笑了，因为他高兴。", "他笑了，因为他难过。"], 0),
        ),
    ],
)
def test_items(tmp_path, record, item):
    assert read_items(str(write_jsonl(tmp_path / "test.jsonl", [record])), ReadSettings()) == [item]


def test_a_table_and_a_wrong_answer(tmp_path):
    (tmp_path / "test.csv").write_text("id,question,A,B,C,answer\r\n1,2 + 2?,3,4,0,B\r\n", encoding="utf-8-sig")
    assert read_items(str(tmp_path / "test.csv"), ReadSettings()) == [QUESTION]
    file = write_jsonl(tmp_path / "test.jsonl", [{"question": "?", "choices": ["a", "b"], "answer": 2}])
    with pytest.raises(InputError, match="line 1: the answer '2' is no choice"):
        read_items(str(file), ReadSettings())


def test_an_answer_with_two_readings_is_refused(tmp_path):
    file = write_jsonl(tmp_path / "test.jsonl", [{"question": "?", "choices": [1, 2, 3], "answer": "1"}])
    with pytest.raises(InputError, match="one choice's text, and another's letter or number"):
        read_items(str(file), ReadSettings())


def test_the_harness_scores_local_files_beside_chance(trained_run, stage_files, tmp_path, cli, monkeypatch):
    from minimind_ds.evaluation import scores

    contexts, original = [], scores.HFLM._loglikelihood_tokens

    def watched(self, requests, **options):
        contexts.extend(self.tokenizer.decode(context) for _, context, _ in requests)
        return original(self, requests, **options)

    monkeypatch.setattr(scores.HFLM, "_loglikelihood_tokens", watched)
    good = ["the model reads a row", "and learns what comes next", "def return x + 1"]
    pairs = [{"sentence_good": text, "sentence_bad": " ".join(text.split()[::-1])} for text in good]
    questions = [
        {"question": "the model reads a row", "choices": ["x def", "of tokens", "a a", "next row"], "answer": 1}
    ]
    files = [write_jsonl(tmp_path / name, items) for name, items in (("p.jsonl", pairs), ("q.jsonl", questions * 2))]

    rows = cli("eval", trained_run, "--tasks", *files, "--json")["scores"]
    figures = [(row["metric"], row["score"], row["chance"], row["items"]) for row in rows]
    assert figures == [("acc", 1, 0.5, 3), ("acc", 1, 0.25, 2), ("acc_norm", 1, 0.25, 2)]
    assert set(contexts) == {"<|im_start|>", "<|im_start|>the model reads a row"}

    contexts.clear()
    assert "chance" in cli("eval", stage_files / "chat", "--tasks", *files)
    assert set(contexts) == {"<|im_start|>", "<|im_start|>user\nthe model reads a row<|im_end|>\n<|im_start|>assistant"}


def test_a_named_group_a_long_question_and_data_that_cannot_be_loaded(trained_run, tmp_path, monkeypatch, capfd):
    from minimind_ds.evaluation import scores

    # The harness takes a folder of the data set's name in place of the hub's.
    monkeypatch.chdir(tmp_path)
    (xcopa := tmp_path / "cambridgeltl/xcopa").mkdir(parents=True)
    item = {"premise": "the model " * 60, "question": "cause", "choice1": "reads a row", "choice2": "x def 1 def + x a"}
    write_jsonl(xcopa / "items.jsonl", [item | {"label": 0}] * 2)
    splits = [{"split": split, "path": "items.jsonl"} for split in ("validation", "test")]
    languages = ["et", "ht", "id", "it", "qu", "sw", "ta", "th", "tr", "vi", "zh"]
    card = {"configs": [{"config_name": language, "data_files": splits} for language in languages]}
    (xcopa / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    (tmp_path / "haonan-li/cmmlu").mkdir(parents=True)
    (tmp_path / "haonan-li/cmmlu/cmmlu.py").touch()
    manager = scores.TaskManager()  # once, since it is slow
    monkeypatch.setattr(scores, "TaskManager", lambda include_defaults: manager)
    command = ["eval", str(trained_run), "--tasks"]

    assert dispatch([*command, "xcopa"]) == 0
    printed = capfd.readouterr()
    [_, row] = printed.out.splitlines()
    assert row.split() == ["xcopa", "acc", "1.000", "0.000", "0.500", "22"]
    assert "that the model was trained on" in printed.err
    assert "git repository" not in printed.err

    for name, advice in {"cmmlu_arts": r"scripts.*Give --tasks a file", "piqa": "HF_ENDPOINT"}.items():
        with pytest.raises(RunError, match=advice):
            dispatch([*command, "xcopa_zh", name])
        assert "as plain text" not in capfd.readouterr().err  # nothing was scored first
    with pytest.raises(InputError, match="did you mean hellaswag"):
        dispatch([*command, "helaswag"])
