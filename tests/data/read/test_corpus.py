import contextlib
import csv
import gzip
import io
import json

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read import formats
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.errors import InputError

TEXTS = ['Hello, "world"; a|b', "你好，世界。\n  第二行\t制表", "{[ 1,5 ]}"]
RECORDS = [{"text": text} for text in TEXTS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator, title=""):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator).writerows([("id", "Text"), *enumerate(TEXTS)])
    return title + stream.getvalue()


def read(folder, name, content, **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = Corpus([str(path)], ReadSettings(**options))
    return [document for _, document in corpus.documents("")], corpus


SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no-final-newline.jsonl": JSONL.rstrip(),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "keys.jsonl": JSONL.replace('{"text"', '{"id": 1, "TEXT"'),
    "array.json": json.dumps(RECORDS),
    "pretty-array.json": json.dumps(RECORDS, indent=4),
    "strings.json": json.dumps(TEXTS),
    "lines.json": JSONL,
    "misnamed.txt": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "unpacked-by-a-browser.jsonl.gz": JSONL,
    "a.jsonl.zst": zstd.compress(JSONL.encode()),
    "comma.csv": table(","),
    "semicolon.csv": table(";", "My corpus, December\n\n"),
    "excel.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_text_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, name, SAVED[name])[0] == TEXTS


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    stream = io.BytesIO()
    parquet.write_table(pyarrow.table({"body": [*TEXTS, None]}), stream)
    assert read(tmp_path, "a.parquet", stream.getvalue(), text_field="Body")[0] == TEXTS
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read(tmp_path, "a.parquet", stream.getvalue()[:-20])


@pytest.mark.parametrize(
    ("split", "documents"), [("line", ["a", "  b", "c"]), ("paragraph", ["a\n  b", "c"]), ("file", ["a\n  b\n\nc"])]
)
def test_plain_text(tmp_path, split, documents):
    assert read(tmp_path, "a.txt", "\r\na\r\n  b\r\n\r\nc", text_split=split)[0] == documents


def test_gbk_is_named_with_its_flag(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*--encoding gbk"):
        read(tmp_path, "a.jsonl", JSONL.encode("gbk"))
    for saved, named in (("gbk", "gbk"), ("utf-8-sig", "utf-8"), ("utf-16-le", None)):
        assert read(tmp_path, "a.jsonl", JSONL.encode(saved), encoding=named)[0] == TEXTS


@pytest.mark.parametrize(("line", "encoding"), [("你好世界", "gbk"), ("你好啊", "gbk"), ("café", "cp1252")])
def test_utf8_under_another_encoding_is_refused_however_late_it_shows(tmp_path, line, encoding):
    with pytest.raises(InputError, match=r"line 20001: .*convert files that differ"):
        read(tmp_path, "a.txt", "plain\n" * 20_000 + f"{line}\n", encoding=encoding)


@pytest.mark.parametrize("template", [None, "{留言}"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", "编号,留言\n1,你好\n"), ("a.jsonl", '{"留言": "你好"}\n')])
def test_field_names_in_gbk_are_an_error_of_the_encoding(tmp_path, name, content, template):
    with pytest.raises(InputError, match=r"line 1: .*--encoding gbk"):
        read(tmp_path, name, content.encode("gbk"), text_template=template)
    assert read(tmp_path, name, content.encode("gbk"), text_template="{留言}", encoding="gbk")[0] == ["你好"]


@pytest.mark.parametrize("text", ["锟斤拷锟斤拷", "你好世界".encode().decode("latin-1"), "a\ufffd\ufffd"])
def test_garbled_text_is_dropped(tmp_path, text):
    documents, corpus = read(tmp_path, "a.jsonl", JSONL + json.dumps({"text": text}))
    assert documents == TEXTS and "1 record looks garbled" in corpus.tally.warnings()[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl", "\n<!DOCTYPE html><title>404</title>", "web page"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "cut off"),
        ("a.jsonl.zst", zstd.compress(JSONL.encode())[:-12], "cut off"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:10] + b"\xff" * 99, "damaged archive"),
        ("a.jsonl", "", "corpus is empty"),
        ("a.jsonl", '{"text": null}\n{"text": " "}\n', "2 records are empty"),
        ("a.jsonl", JSONL + '{"text": "cut o', r"a.jsonl, line 4: not valid JSON.*--skip-bad"),
        ("a.jsonl", '{"body": "x"}', r"the record has 'body'.*--text-field"),
        ("a.jsonl", '[{"role": "user", "content": "x"}]', "a lone message"),
        ("a.jsonl", '{"text": 5}', "must be a string"),
        ("a.txt", "你好, and more".encode("utf-16-le"), "utf-16-le"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-1], "no closing bracket"),
        ("a.jsonl", '{"text": "x", "y": ' + "[" * 100 + "]" * 100 + "}", "nested"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.csv", "a,b\n1,2\n", "--text-field"),
        ("a.csv", "id,text\n1,one,two\n", "line 2: 3 fields"),
        ("a.jsonl", JSONL + '{"instruction": "a", "output": "b"}', "separate runs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path, name, {"a.jsonl": '{"text": "%s"}', "a.json": '["%s"]', "a.txt": "%s"}[name] % ("x" * 2000))


@pytest.mark.parametrize("indent", [None, 2])
def test_skip_bad_counts_and_goes_on(tmp_path, indent):
    records = [json.dumps(record, indent=indent) for record in RECORDS]
    records.insert(1, records[0].replace(":", ""))
    documents, corpus = read(tmp_path, "a.jsonl", "\n".join(records), skip_bad=True)
    assert (documents, corpus.tally.counts["bad"]) == (TEXTS, 1)


@pytest.mark.parametrize(
    ("row", "documents"),
    [
        ("<s>a</s> <s>b</s>", ["a", "b"]),
        ("<|im_start|>a<|im_end|> <|im_start|>b<|im_end|>", ["a", "b"]),
        ("a<|im_end|>b<|im_end|>", ["a", "b"]),
        ("was <s>5</s>", ["was <s>5</s>"]),
        ("write <|im_end|> to stop", ["write <|im_end|> to stop"]),
    ],
)
def test_upstream_markers(tmp_path, row, documents):
    assert read(tmp_path, "a.txt", row)[0] == documents
    assert read(tmp_path, "a.txt", row, split_markers=False)[0] == [row]


def test_folders_and_globs(tmp_path):
    (tmp_path / "deep/.git").mkdir(parents=True)
    for name in ("b.txt", "deep/c.txt", "a.txt", "README.md", "deep/.git/x.txt", "picture.png"):
        (tmp_path / name).write_text(name)
    for names in ([tmp_path], [tmp_path / "*.txt", tmp_path / "**/c.*", tmp_path / "a.txt"]):
        documents = Corpus(list(map(str, names)), ReadSettings()).documents("")
        assert [text for _, text in documents] == ["a.txt", "b.txt", "deep/c.txt"]


def test_every_conversation_style_means_the_same(tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi\nthere"), ("assistant", "Hello")]
    messages = [{"role": role, "content": content} for role, content in turns]
    styles = [
        {"conversations": [{**message, "reasoning_content": "", "tools": ""} for message in messages]},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]},
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "Hi\nthere"}, {"from": "gpt", "value": "Hello"}],
        },
        {"system": "Be brief.", "instruction": "Hi", "input": "there", "output": "Hello"},
        messages,
    ]
    documents, _ = read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, styles)))
    assert [document.messages for document in documents] == [messages] * 5


@given(
    texts=st.lists(st.text(min_size=1).filter(lambda t: t.strip() and not {*"\r\0"} & {*t}), min_size=1),
    indent=st.sampled_from([None, 1]),
)
def test_values_survive_any_buffer_boundary(tmp_path_factory, texts, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "READ_CHARACTERS", 3)
        content = json.dumps([{"n": [1.5e3, None, True], "text": text} for text in texts], indent=indent)
        assert read(tmp_path_factory.getbasetemp(), "fuzz.json", content)[0] == texts


NAMES = "text messages conversations role from content value instruction output history tools tool_calls name"
NAMES += " question answer prompt completion context data label weight thinking human assistant function arguments type"
KEYS = st.sampled_from(NAMES.split())
VALUES = st.recursive(
    st.sampled_from([None, 1, "", "user", "gpt", "function_call", "{}", "[1]", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(
    name=st.sampled_from(list(SAVED)),
    edits=st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=3))),
    value=VALUES,
    skip=st.booleans(),
)
def test_fuzzed_files_are_read_or_refused_never_crash(tmp_path_factory, name, edits, value, skip):
    content = bytearray(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
    for place, replacement in edits:
        content[place : place + 2] = replacement
    for file, data in ((name, bytes(content)), ("value.jsonl", json.dumps(value))):
        with contextlib.suppress(InputError):
            documents, _ = read(tmp_path_factory.getbasetemp(), file, data, skip_bad=skip)
            assert all(not isinstance(document, str) or document.encode() for document in documents)
