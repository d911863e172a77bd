"""What one document is in plain text, which files of a folder are read, and what is no text at all."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.clean.features import is_garbled as is_garbled_to_clean
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.errors import InputError

STORIES = ["The ferry left.\nIt was late.\n\nNobody minded.", "船夫数了油灯。\n一盏也不少。", "The end."]
PAGE = '# Kettle\n\nEnd each text in `<|endoftext|>`.\n\n```python\nx = f"{a}<|endoftext|>{b}"\n```\n\n| a |\n|---|'


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = Corpus([str(path)], ReadSettings(**options))
    documents = [document for _, document in corpus.documents(None)]
    return documents, "\n".join(corpus.tally.warnings() + corpus.tally.notes() + corpus.file_account().notes())


SEPARATED = {
    "own line": "".join(f"{story}\n<|endoftext|>\n" for story in STORIES),
    "joined": "<|endoftext|>".join(STORIES),
    "start and end": "".join(f"<|startoftext|>{story}<|endoftext|>\n" for story in STORIES),
    "wiki": "".join(f'<doc id="{n}" url="u" title="t">\n{story}\n\n</doc>\n' for n, story in enumerate(STORIES)),
}


@pytest.mark.parametrize("form", SEPARATED)
@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_files_own_separators_decide(tmp_path, form, saved):
    assert read(tmp_path / "corpus_00", saved(SEPARATED[form]))[0] == STORIES
    lines = [line for story in STORIES for line in story.split("\n") if line]
    assert read(tmp_path / "corpus_00", text_split="line")[0] == lines


def test_the_first_separator_may_follow_a_whole_book(tmp_path):
    book = "\n".join(f"Line {number} of the book." for number in range(5000))
    assert read(tmp_path / "a.txt", f"{book}\n<|endoftext|>\n{book}")[0] == [book, book]


def test_a_marker_that_is_spoken_of_is_text_and_the_user_is_told(tmp_path):
    lines = ["One line.", 'GPT-2 writes "<|endoftext|>" between texts.', "It is called <|endoftext|>.", "Another."]
    documents, account = read(tmp_path / "a.txt", "\n".join(lines))
    assert documents == lines and "2 records have <|endoftext|> within their text" in account


@pytest.mark.parametrize("name", ["kettle.md", "kettle.py", "KETTLE.RST", "kettle.c"])
def test_markdown_and_code_are_read_whole(tmp_path, name):
    documents, account = read(tmp_path / name, PAGE + "\n")
    assert documents == [PAGE] and "1 record is a whole file" in account


@given(
    st.lists(st.lists(st.sampled_from(["床前明月光。", "A line.", "  indented"]), min_size=1), min_size=2, max_size=9)
)
def test_empty_lines_group_lines(tmp_path_factory, groups):
    paragraphs = ["\n".join(lines) for lines in groups]
    assert read(tmp_path_factory.getbasetemp() / "groups.txt", "\n\n".join(paragraphs))[0] == paragraphs


def test_a_stray_empty_line_among_many_groups_nothing(tmp_path):
    lines = [f"Document {number}." for number in range(500)]
    assert read(tmp_path / "a.txt", "\n".join([*lines[:300], "", *lines[300:], "", ""]))[0] == lines


def test_big5_is_not_taken_for_gbk(tmp_path):
    text = "第一天清早，船夫在橋頭數了油燈。"
    for encoding in (None, "gbk"):
        with pytest.raises(InputError, match=r"gbk.*big5.*gb18030"):
            read(tmp_path / "a.txt", text.encode("big5"), encoding=encoding)
    assert read(tmp_path / "a.txt", encoding="big5")[0] == [text]


@pytest.mark.parametrize(("name", "vocabulary"), [("train.bin", 50257), ("tokens", 6400), ("ids.dat", 50257)])
def test_token_ids_are_not_text(tmp_path, name, vocabulary):
    ids = 300 + np.random.default_rng(0).zipf(1.2, 5000) % (vocabulary - 300)
    with pytest.raises(InputError, match="is not text"):
        read(tmp_path / name, ids.astype("<u2").tobytes(), skip_bad=True)


@pytest.mark.parametrize(
    ("text", "is_garbled"),
    [
        ("A long and sound text. " * 400 + "\ufffd\ufffd", False),
        ("Привет, как ваши дела сегодня?".encode().decode("cp1252", "replace"), True),
        ("Déjà vu, naïve café: ça va très bien.", False),
    ],
    ids=["two lost bytes", "Russian as cp1252", "French"],
)
def test_clean_and_train_agree_on_what_is_garbled(tmp_path, text, is_garbled):
    documents, _ = read(tmp_path / "a.jsonl", json.dumps({"text": text}) + '\n{"text": "Sound."}')
    assert (text not in documents) == is_garbled_to_clean(text) == is_garbled


@pytest.mark.parametrize(
    "flags",
    [
        {"text_field": "段落"},
        {"text_field": "段落.内容"},
        {"text_template": "{段落}"},
        {"text_template": "{段落.内容}"},
    ],
)
def test_paragraphs_that_are_objects(tmp_path, flags):
    paragraphs = [
        {"行号": n, "是否重复": False, "md5": "0f" * 16, "内容": text} for n, text in enumerate(["一。", "二。"])
    ]
    record = json.dumps({"段落": paragraphs, "时间": "20260101"})
    with pytest.raises(InputError, match=r"--text-field '段落\.内容'"):
        read(tmp_path / "a.jsonl", record)
    assert read(tmp_path / "a.jsonl", **flags)[0] == ["一。\n二。"]


@pytest.fixture
def linked(tmp_path):
    for name in ("data/notes.txt", "disk2/web/part.txt", "unrelated.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/web").symlink_to("../disk2/web")
    return tmp_path / "data"


def test_a_linked_folder_is_read_once_whatever_loops_there_are(linked):
    for link, target in (("again", "web"), ("up", ".."), ("web/back", "../../data"), ("web/self", ".")):
        (linked / link).symlink_to(target)
    documents, account = read(linked)
    assert sorted(documents) == ["data/notes.txt", "disk2/web/part.txt"]
    assert "1 file was named twice, and is read once" in account


@pytest.mark.parametrize("link", ["books", "books.jsonl"])
def test_a_link_to_nothing_is_missing_data(linked, link):
    (linked / "latest.log").symlink_to("gone")
    assert len(read(linked)[0]) == 2
    (linked / link).symlink_to("../disk3/books")
    with pytest.raises(InputError, match=f"{link}: this is a link to nothing"):
        read(linked)
    assert f"cannot be reached, and was passed over: {linked / link}" in read(linked, skip_bad=True)[1]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["blood_test.txt", "handbook.txt", "staff_training.txt"], []),
        (["dev-guide.txt", "the_night_train.txt"], []),
        (["wiki.train.txt"], ["wiki.test.txt"]),
        (["Stories-train.txt"], ["Stories-valid.txt"]),
        (["input.txt"], ["val.txt"]),
    ],
)
def test_prose_is_a_split_only_if_it_is_named_like_one(tmp_path, trained, held_out):
    for name in trained + held_out:
        (tmp_path / name).write_text(name)
    assert read(tmp_path)[0] == trained
