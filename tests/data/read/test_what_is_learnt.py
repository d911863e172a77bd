"""Records that could be read in a way that teaches the wrong thing."""

import json

import pytest
from helpers import write_jsonl

from minimind_ds.config.settings import ReadSettings
from minimind_ds.data.read.corpus import Corpus
from minimind_ds.data.read.documents import texts_of
from minimind_ds.errors import InputError

SOUND = [{"question": f"What is {number} and one?", "answer": str(number + 1)} for number in range(40)]
TOOL = {"name": "tide", "description": "The next high tide.", "parameters": {}}
USER = {"role": "user", "content": "When?"}


@pytest.fixture
def read(tmp_path):
    def documents(records, as_prompts=False, **options):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        documents.corpus = Corpus([str(path)], ReadSettings(**options), as_prompts=as_prompts)
        return [document for _, document in documents.corpus.documents(None)]

    return documents


def call(port):
    return {"name": "tide", "arguments": {"port": port}}


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["wool", "tin"], "answer": "B"},
        {"choices": ["wool", "tin"], "answer": 1},
        {"options": '["wool", "tin"]', "answer": "B"},
        {"options": ["A. wool", "B. tin"], "answer": "B"},
        {"options": {"A": "wool", "B": "tin"}, "answer": "B"},
        {"choices": {"label": ["A", "B"], "text": ["wool", "tin"]}, "answerKey": "B"},
        {"A": "wool", "B": "tin", "answer": "B"},
        {"option_a": "wool", "option_b": "tin", "answer": "B"},
    ],
)
def test_options_are_in_the_prompt(read, options):
    record, prompt = {"question": "A metal?", **options}, "A metal?\nA. wool\nB. tin"
    assert texts_of(read([record])[0]) == [prompt, "B"]
    [asked] = read([record], as_prompts=True)
    assert asked.as_given == prompt and "B" in asked.columns.values()


@pytest.mark.parametrize(("choices", "message"), [([2, 3, 4], "could be an option"), (["x", "y"], "counts from 1")])
def test_an_answers_number_must_be_clear(read, choices, message):
    with pytest.raises(InputError, match=message):
        read([{"question": "Which?", "choices": choices, "answer": 2}])


def test_a_sums_numbers_are_no_options(read):
    assert texts_of(read([{"question": "3 + 4?", "a": 3, "b": 4, "answer": 7}])[0]) == ["3 + 4?", "7"]


@pytest.mark.parametrize(
    ("labels", "answers", "kept"),
    [([0, 1, 2], "abc", 3), (["0", "1", "0"], "aba", 3), ([0, 1, 0], "abc", 1), ([False, True, False], "aba", 1)],
)
def test_a_label_is_a_class_or_a_verdict(read, labels, answers, kept):
    records = [{"question": f"{n}?", "answer": answers[n], "label": labels[n]} for n in range(3)]
    assert len(read(records)) == len(read(records, prompt_template="{question}", reply_template="{answer}")) == kept


def test_objects_are_written_as_json(read):
    records = [{"instruction": "Order?", "output": {"杯": 2}}, {"instruction": "Fruit?", "output": ["fig"]}]
    assert [texts_of(one)[1] for one in read(records)] == ['{"杯": 2}', '["fig"]']
    assert texts_of(read(records[:1], prompt_template="{instruction}", reply_template="{output}")[0])[1] == '{"杯": 2}'
    with pytest.raises(InputError, match=r"--prompt-template '\{question\}' --reply-template '\{answer.value\}'"):
        read([{"question": "Where?", "answer": {"aliases": ["CH"], "value": "Switzerland"}}])


def test_xlams_answers_are_tool_calls(read):
    [chat] = read([{"query": "When?", "answers": json.dumps([call("Brest")]), "tools": json.dumps([TOOL])}])
    assert chat.tools == [TOOL] and chat.messages[1]["tool_calls"][0]["function"] == call("Brest")


def test_all_styles_of_tool_records_give_one_conversation(read):
    calls = [{"id": port, "type": "function", "function": call(port)} for port in ("Brest", "Cork")]
    calling = {"role": "assistant", "content": "Both.", "tool_calls": calls}
    results = [
        {"role": "tool", "content": time, "tool_call_id": port} for port, time in (("Brest", "6"), ("Cork", "7"))
    ]
    swift = [{"role": "tool_call", "content": json.dumps(one["function"])} for one in calls]
    hermes = {"role": "tool", "content": "<tool_response>\n6\n</tool_response>\n<tool_response>7</tool_response>"}
    middles = [
        [calling, *results],
        [calling, *results[::-1]],
        [{"role": "assistant", "content": "Both."}, *swift, *({"role": "tool_response", "content": n} for n in "67")],
        [calling, hermes],
    ]
    end = {"role": "assistant", "content": "At 6 and 7."}
    first, *others = read([{"messages": [USER, *middle, end]} for middle in middles])
    assert texts_of(first) == ["When?", "Both.", "6", "7", "At 6 and 7."] and others == [first] * 3
    system = {"role": "system", "content": f"See <tools></tools>.\n<tools>\n{json.dumps([TOOL])}\n</tools>"}
    assert texts_of(read([{"messages": [system, USER, end], "tools": [TOOL]}])[0])[0] == "See <tools></tools>."


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda n: {"instruction": "Translate.", "source": "ab"[n] * 5, "output": str(n)}, "most prompts are the same"),
        (lambda n: SOUND[n] | {"body": f"Here is passage {n}, which tells."}, "'body' is not read, and it holds"),
        (lambda n: SOUND[n] | {"premise": "下雨了。"}, "the question is about it"),
        (lambda n: SOUND[n] | {"image": f"{n}.png"}, "what it cannot see"),
    ],
)
@pytest.mark.parametrize("as_prompts", [False, True])
def test_a_field_that_matters_must_be_named(read, fields, message, as_prompts):
    records = [fields(0), fields(1)]
    with pytest.raises(InputError, match=message):
        read(records, as_prompts)
    question, answer = (f"{{{name}}}" for name in list(records[0])[:2])
    assert len(read(records, as_prompts, prompt_template=question, reply_template=answer)) == 2


def test_fields_that_do_not_matter(read):
    assert (
        len(read([{"id": n, "instruction": "Write a poem.", "output": f"Poem {n}", "by": "me"} for n in range(4)])) == 4
    )
    assert len(read([one | {"topic": "simple sums", "original": one["question"]} for one in SOUND])) == 40


def test_a_record_that_is_also_written_out_as_one_text(read):
    parts = {"instruction": "Name a fish.", "input": "A small one.", "output": "A sprat."}
    assert len(read([parts | {"text": "Below is a task.\n\n" + "\n\n### ".join(parts.values())}])) == 1


def test_a_part_of_a_reply_that_is_not_to_be_learnt(read):
    reply = {"role": "assistant", "content": "No. Yes.", "train_detail": [{"begin_offset": 0, "train": False}]}
    with pytest.raises(InputError, match="'train_detail' leaves out a part"):
        read([{"messages": [USER, reply]}])


@pytest.mark.parametrize(
    ("answer", "flaw"),
    [("锟斤拷", "garbled"), ("[INST] a", "formatted"), ("I am {{name}}.", "placeholder"), ("#N/A", "placeholder")],
)
def test_flawed_records_are_dropped_and_many_are_refused(read, answer, flaw):
    flawed = [{"question": "Who?", "answer": answer}]
    assert len(read(SOUND + flawed * 3)) == 40 and read.corpus.tally.not_trained()["records"] == {flaw: 3}
    with pytest.raises(InputError, match=r"9 of 49 records .*line 41"):
        read(SOUND + flawed * 9)
    assert len(read(SOUND + flawed * 9, skip_bad=True)) == 40


def test_braces_in_code_and_a_common_label_are_no_placeholders(read):
    assert len(read([{"question": "Show a name?", "answer": "<b>{{ name }}</b>"}])) == 1
    same = [one | {"answer": "N/A"} for one in SOUND * 30]
    assert len(read([*same, SOUND[0]])) == 1201
    with pytest.raises(InputError, match="all 1,200 replies are the placeholder 'N/A'"):
        read(same)
