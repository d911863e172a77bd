"""Records as people have them: what is trained on, and the account of all the rest."""

import bz2
import json
import lzma
import re

import pytest
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read import formats
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.errors import InputError


def user(words, **more):
    return {"role": "user", "content": words, **more}


def reply(words, **more):
    return {"role": "assistant", "content": words, **more}


def read_path(path, **options):
    corpus = Corpus([str(path)], ReadSettings(**options))
    return [document for _, document in corpus.documents("")], corpus.tally


@pytest.fixture
def read(tmp_path):
    return lambda *records, **options: read_path(write_jsonl(tmp_path / "a.jsonl", records), **options)


def exchange_styles(question, answer):
    return [
        {"question": question, "answer": answer},
        {"prompt": question, "completion": answer},
        {"Input": question, "Target": answer},
        {"query": question, "response": answer},
        {"problem": question, "solution": answer},
        {"instruction": "", "input": question, "output": answer, "history": [["", ""]]},
        {"instruction": question, "context": "", "response": answer},
        {"prompt": [user(question)], "completion": [reply(answer)], "label": True},
        {"conversation": [{"human": question, "assistant": answer}]},
        {"messages": [user([{"type": "text", "value": question}]), reply([answer])], "conversations": None},
        {"data": [{"question": question, "answer": answer}]},
    ]


WORDS = st.text(min_size=1, max_size=20).filter(lambda text: text.strip() not in ("", "空") and not {*"\r\0"} & {*text})


@given(question=WORDS, answer=WORDS)
def test_every_style_of_exchange_means_the_same(tmp_path_factory, question, answer):
    styles = exchange_styles(question, answer)
    documents, tally = read_path(write_jsonl(tmp_path_factory.getbasetemp() / "styles.jsonl", styles))
    assert [document.messages for document in documents] == [[user(question), reply(answer)]] * len(styles)
    assert tally.not_trained()["fields"] == {}


@given(style=st.integers(0, 9), name=st.from_regex("x[a-z]{3}", fullmatch=True), value=WORDS | st.integers())
def test_any_further_field_is_accounted_for(tmp_path_factory, style, name, value):
    record = exchange_styles("q", "a")[style] | {name: value}
    _, tally = read_path(write_jsonl(tmp_path_factory.getbasetemp() / "further.jsonl", [record] * 2))
    assert tally.not_trained()["fields"][name]["records"] == 2
    assert repr(name) in " ".join(tally.warnings() + tally.notes())


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "When?", "context": "In 1987.", "response": "1987"}, [user("When?\nIn 1987."), reply("1987")]),
        (
            {"system_prompt": "French.", "instruction": "Hi.", "response": "Salut."},
            [{"role": "system", "content": "French."}, user("Hi."), reply("Salut.")],
        ),
        ({"messages": [user("?"), reply("4", thinking="Add.")]}, [user("?"), reply("4", reasoning_content="Add.")]),
        (
            {"messages": [user("?"), reply([{"type": "thinking", "thinking": "Add."}, {"text": "4"}])]},
            [user("?"), reply("4", reasoning_content="Add.")],
        ),
        ({"question": "2+2?", "answer": 4}, [user("2+2?"), reply("4")]),
    ],
)
def test_passages_system_prompts_and_thoughts_are_read(read, record, messages):
    (conversation,), tally = read(record)
    assert (conversation.messages, tally.warnings(), tally.notes()) == (messages, [], [])


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"weight": 0.0}, {"loss_mask": 0}]
)
def test_a_marked_reply_is_only_context(read, mark):
    turns = [user("2+2?", loss=None), reply("5", **mark), user("Again."), reply("4", weight=1)]
    (conversation,), tally = read({"system": "Be right.", "messages": turns}, {"messages": turns[:2]})
    assert [conversation.messages[place]["content"] for place in conversation.untrained] == ["5"]
    assert tally.not_trained() == {"records": {"all_marked": 1}, "turns": {"marked": 1}, "fields": {}, "files": {}}


@pytest.mark.parametrize("label", [{"label": False}, {"kto_tag": False}, {"label": "False"}, {"label": 0}])
def test_a_reply_labelled_bad_is_dropped_and_counted(read, label):
    bad = [{"messages": [user("?"), reply("5")], **label}, {"prompt": "?", "completion": "5", **label}]
    documents, tally = read(*bad, {"messages": [user("?"), reply("4")], "label": True})
    assert [document.messages[-1] for document in documents] == [reply("4")]
    assert tally.warnings()[0].startswith("2 records have a reply that is labelled as bad")


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"conversations": [user("a"), reply("b"), user("c"), reply("")]}, "reinforcement learning"),
        ({"conversations": [user("a"), reply("空")]}, "reinforcement learning"),
        ({"conversations": [user("a"), reply("b"), user("c")], "gt": ["4"]}, "reinforcement learning"),
        ({"prompt": [user("?")], "answer": "4"}, "reinforcement learning"),
        ({"prompt": "?"}, "reinforcement learning"),
    ],
)
def test_prompts_are_refused_by_name_even_with_skip_bad(read, record, name):
    with pytest.raises(InputError, match=name):
        read(record, record, skip_bad=True)


def test_one_unfinished_conversation_among_others_is_only_counted(read):
    whole = [{"messages": [user("?"), reply(str(number))]} for number in range(2)]
    documents, tally = read(*whole, {"messages": [user("a"), reply("b"), user("c"), reply("")]})
    assert (len(documents), documents[2].untrained, dict(tally.turns)) == (3, {3}, {"empty reply": 1})


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"question": "?", "answer": "a", "score": 0.1}, "'score'.*which replies are good"),
        ({"messages": [user("?"), reply("a", weight=0.5)]}, "'messages.weight'.*which replies are good"),
        ({"messages": [user("?"), reply("Hello.")]}, "all 20 conversations end in the same reply"),
    ],
)
def test_what_looks_wrong_is_a_warning(read, record, warning):
    assert re.search(warning, "\n".join(read(*[record] * 20)[1].warnings()))


def test_the_error_for_an_unread_text_suggests_templates(read):
    with pytest.raises(InputError, match=r"'summary'.*--prompt-template '\{content\}' --reply-template '\{summary\}'"):
        read({"content": "hat#red", "summary": "A bright red hat."})


def test_ids_urls_and_class_labels_beside_a_text_are_no_warning(read):
    _, tally = read({"text": "Short.", "url": "https://example.org/a/long/path", "label": 0})
    assert tally.warnings() == []
    assert tally.notes()[0].endswith("'url' (1), 'label' (1)")


@pytest.mark.parametrize(
    "turn",
    [
        reply(None, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}]),
        {"from": "function_call", "value": '{"name": "f", "parameters": {"city": "Oslo"}}'},
    ],
)
def test_a_calls_arguments_are_an_object(read, turn):
    (conversation,), _ = read({"messages": [user("?"), turn]})
    assert conversation.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"city": "Oslo"}}


POEM = {"author": "李白", "paragraphs": ["床前明月光，", "疑是地上霜。"], "title": "静夜思", "meta": {"year": [726]}}


def test_templates(read):
    lines = "床前明月光，\n疑是地上霜。"
    assert read(POEM, text_template=r"《{Title}》{{{meta.year.0}}}\n{paragraphs}")[0] == [f"《静夜思》{{726}}\n{lines}"]
    assert read(POEM, text_field="paragraphs")[0] == [lines]
    (conversation,), tally = read(POEM, prompt_template="写《{title}》", reply_template="{paragraphs}")
    assert conversation.messages == [user("写《静夜思》"), reply(lines)]
    assert list(tally.not_trained()["fields"]) == ["author", "meta"]
    with pytest.raises(InputError, match="no field called 'body'; the record has 'author'"):
        read(POEM, text_template="{body}")


def test_a_template_finds_a_tables_header(tmp_path):
    (tmp_path / "a.csv").write_text("My poems\nTitle;Body\nA;b c\n;\n")
    assert read_path(tmp_path / "a.csv", text_template="{title}: {body}")[0] == ["A: b c"]


@pytest.mark.parametrize(
    "options",
    [{"text_template": t} for t in ("plain", "{", "{}", "{a!r}")]
    + [{"prompt_template": "{a}"}, {"text_field": "a", "text_template": "{a}"}],
)
def test_bad_templates_are_refused(options):
    with pytest.raises(ValidationError):
        ReadSettings(**options)


def test_unknown_fields_get_the_flags_for_them_and_not_skip_bad(read):
    with pytest.raises(InputError, match=r"--text-template '\{paragraphs\}\\n\{title\}'") as refusal:
        read(POEM)
    assert "--skip-bad" not in str(refusal.value)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("count", [3, 9000])
def test_a_wrapped_array_of_any_size_is_unwrapped(tmp_path, monkeypatch, indent, count):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 10_000)
    texts = [f"text {number}" for number in range(count)]
    wrapper = {"version": "1.0", "data": [{"text": text} for text in texts], "licence": {"name": "MIT"}}
    (tmp_path / "a.json").write_text(json.dumps(wrapper, indent=indent))
    documents, tally = read_path(tmp_path / "a.json")
    assert (documents, list(tally.not_trained()["fields"])) == (texts, ["version", "licence"])


def test_columnar_files_read_as_the_same_records_in_json(read, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "clock", "arguments": {"zone": "UTC"}}]
    records = [{"messages": [user("?"), reply(None, tool_calls=[call])], "conversations": None} for call in calls]
    records.append(
        {"messages": None, "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
    )
    table = pyarrow.Table.from_pylist(records)
    parquet.write_table(table, tmp_path / "a.parquet")
    saved = tmp_path / "saved"
    saved.mkdir()
    for path, writer in (
        (saved / "data-0.arrow", pyarrow.ipc.new_stream),
        (tmp_path / "a.feather", pyarrow.ipc.new_file),
    ):
        with writer(path, table.schema) as file:
            file.write_table(table)
    (saved / "state.json").write_text('{"_data_files": []}')
    for name in ("a.parquet", "a.feather", "saved"):
        assert read_path(tmp_path / name)[0] == read(*records)[0]


def test_every_file_of_a_folder_is_read_or_named(tmp_path):
    line = b'{"text": "shard"}\n'
    files = {"a.jsonl": line, "b.jsonl.xz": lzma.compress(line), "c.jsonl.bz2": bz2.compress(line), "d.dat": line}
    for name, content in (files | {"README.md": b"hello"}).items():
        (tmp_path / name).write_bytes(content)
    corpus = Corpus([str(tmp_path), str(tmp_path / "a.jsonl")], ReadSettings())
    assert [text for _, text in corpus.documents("")] == ["shard"] * 3
    account = corpus.file_account()
    named = [entry["first"] for entry in account.not_trained()["files"].values()]
    assert named == [[str(tmp_path / name)] for name in ("README.md", "d.dat", "a.jsonl")]
    assert "d.dat" in account.warnings()[0]


def test_plain_text_with_markers_or_wrapped_lines(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("Tom had a cat.\nIt was grey.\n<|endoftext|>\nSue had a dog.\n<|endoftext|>\nThe end.\n")
    assert read_path(path)[0] == ["Tom had a cat.\nIt was grey.", "Sue had a dog.", "The end."]
    assert "<|endoftext|>" in read_path(path, split_markers=False)[0]
    path.write_text("The old ferry left the harbour before\ndawn and did not come back.\n\nNobody asked why.\n")
    assert read_path(path)[0] == path.read_text().strip().split("\n\n")
    assert len(read_path(path, text_split="line")[0]) == 3
    path.write_text("Dawn came.\n" + "and the ferry left. So did we, before\n" * 3000)
    with pytest.raises(InputError, match="look wrapped, but no empty line ends a paragraph"):
        read_path(path)
    path.write_text("One whole sentence.\nAnother of them.\n")
    assert read_path(path)[1].warnings() == []
