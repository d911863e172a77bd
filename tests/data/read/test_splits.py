"""Which files a folder, a pattern or a zip archive stands for."""

import json
import zipfile

import pytest
from helpers import conversations, resolved, write_jsonl

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read import sources
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.listing import Selection
from minimind_ds.errors import InputError


def saved(folder, names, as_zip=False):
    """Each file holds its own name as its text."""
    contents = {name: name if name.endswith((".md", ".txt")) else json.dumps({"text": name}) for name in names.split()}
    if as_zip:
        with zipfile.ZipFile(folder / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        return folder / "set.zip"
    for name, content in contents.items():
        (folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "set" / name).write_text(content)
    return folder / "set"


def read(name, purpose="train"):
    return " ".join(text for _, text in Corpus([str(name)], ReadSettings(), Selection(purpose)).documents(None))


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize(
    ("names", "train", "validation", "test"),
    [
        ("train.jsonl dev.jsonl test.jsonl all.jsonl", "train.jsonl", "dev.jsonl", "test.jsonl"),
        ("x_Train1.json x_train2.json x-eval.json", "x_Train1.json x_train2.json", "x-eval.json", "x-eval.json"),
        ("train/test.jsonl val/a.jsonl", "train/test.jsonl", "val/a.jsonl", "val/a.jsonl"),
        ("data.jsonl test.jsonl", "data.jsonl", "test.jsonl", "test.jsonl"),
        ("wiki.train.txt wiki.valid.txt", "wiki.train.txt", "wiki.valid.txt", "wiki.valid.txt"),
        ("contest.jsonl latest.jsonl", *["contest.jsonl latest.jsonl"] * 3),
        ("dev-guide.txt testing.md training.md", *["dev-guide.txt testing.md training.md"] * 3),
        ("corpus.txt test.txt", "corpus.txt", "test.txt", "test.txt"),
        ("my-eval/train.json my-eval/test.json", "my-eval/train.json", *["my-eval/test.json"] * 2),
        ("training/all.json training/test.json", "training/all.json", *["training/test.json"] * 2),
        ("d\\train.json d\\test.json", "d\\train.json", *["d\\test.json"] * 2),
        ("more.jsonl train.jsonl", *["more.jsonl train.jsonl"] * 3),
        ("a.jsonl __MACOSX/._a.jsonl README.md", *["a.jsonl"] * 3),
    ],
)
def test_each_purpose_gets_its_split(tmp_path, as_zip, names, train, validation, test):
    name = saved(tmp_path, names, as_zip)
    assert [read(name, purpose) for purpose in ("train", "validation", "test")] == [train, validation, test]


@pytest.mark.parametrize("as_zip", [False, True])
def test_a_file_that_is_named_is_taken(tmp_path, as_zip):
    name = saved(tmp_path, "train.jsonl test.jsonl", as_zip)
    assert read(name / "test.jsonl") == read(name / "te*") == "test.jsonl"
    assert read(name / "*.jsonl") == "train.jsonl"


@pytest.mark.parametrize(
    ("names", "purpose", "message"),
    [
        ("test.jsonl", "train", "has no train split, so name the file to read. It has test: test.jsonl"),
        ("train.jsonl test.jsonl", "any", "has several splits"),
        ("a.txt b.txt c.txt testing.txt training.txt", "train", "and 3 that are not. Name the files"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, names, purpose, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, names), purpose)


def test_an_archive_beside_its_unpacked_files_is_read_once(tmp_path):
    folder = saved(tmp_path, "a.jsonl")
    saved(folder, "a.jsonl b.jsonl", as_zip=True)
    assert read(folder) == "a.jsonl b.jsonl"


def test_archives_that_are_refused(tmp_path):
    archive = saved(tmp_path, "a.jsonl", as_zip=True)
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-30])
    with pytest.raises(InputError, match=r"set\.zip is cut off"):
        read(archive)
    with zipfile.ZipFile(archive, "w") as bomb:
        bomb.writestr("a.jsonl", "{}")
        bomb.infolist()[0].file_size = sources.MAX_UNPACKED_BYTES + 10**9
    with pytest.raises(InputError, match=r"would unpack to 21\.0 GB, over the limit of 20 GB"):
        read(archive)


def test_every_command_takes_its_own_split(stage_files, tmp_path, cli):
    chats, folder = conversations(30), tmp_path / "set"
    folder.mkdir()
    for name, some in {"train": chats[:20], "validation": chats[20:27], "test": chats[27:]}.items():
        write_jsonl(folder / f"{name}.jsonl", some)
    data = resolved(folder, tmp_path / "run", max_seq_len=256).data
    assert (data.sources[0].train.count, data.valid.count) == (20, 7)
    assert cli("prepare", folder, "--vocab-size", 400, "--json")["documents"] == 20
    assert cli("clean", folder, "--against", folder, "--out", tmp_path / "cleaned", "--json")["documents"] == 20
    judge = ["eval", stage_files / "chat", "--data", folder, "--json"]
    assert cli(*judge)["examples"] == cli(*judge, "--reward", "answer", "--max-new-tokens", 2)["prompts"] == 3
