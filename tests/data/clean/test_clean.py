"""`minimind-ds clean`, on made-up English and Chinese."""

import base64
import gzip
import itertools
import json
import random
import signal

import pytest
from helpers import CLI, started, train, wait_for, write_jsonl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minimind_ds.errors import InputError

TABLE = "+--------+--------+\n" + "".join(f"| {row:6} | 0      | 0 0 0 0 |\n+--------+--------+\n" for row in range(30))
CODE = "def area(width, height):\n    return width * height\n\n\nfor size in range(3):\n    print(area(size, size))\n"
POEM = "床前明月光，疑是地上霜。\n举头望明月，低头思故乡。"
PROSE = "我们今天在学校里学习了怎样训练一个小的语言模型，大家都觉得很有意思。"


def text(seed, chinese=False, words=80):
    chance = random.Random(seed)
    if chinese:
        return "".join(chr(0x4E00 + chance.randrange(3000)) + "，" * (chance.random() < 0.1) for _ in range(words))
    return " ".join("".join(chance.choices("abcdefghijklm", k=4)) for _ in range(words)) + "."


def chat(question, reply, system=text("system", words=300)):  # noqa: B008
    return {
        "messages": [
            {"role": role, "content": said} for role, said in zip(ROLES, (system, question, reply), strict=True)
        ]
    }


ROLES = ("system", "user", "assistant")


def lines_of(*paths):
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


@pytest.fixture
def verdicts(cli, tmp_path):
    """Each record's reason, or None."""

    def run(records, *flags):
        data = write_jsonl(tmp_path / "in.jsonl", records)
        summary = cli("clean", data, "--out", tmp_path / "out", *flags, "--json", status=None)
        removed = {int(line["place"].split()[-1]): line["reason"] for line in lines_of(tmp_path / "out/removed.jsonl")}
        reasons = [removed.get(number + 1) for number in range(len(records))]
        if "--strip-boilerplate" not in flags:
            kept = [record for record, reason in zip(lines_of(data), reasons, strict=True) if reason is None]
            assert lines_of(*tmp_path.glob("out/kept/*")) == kept
        assert (summary["documents"], summary["kept"]) == (len(records), reasons.count(None))
        assert summary["removed"] == {reason: reasons.count(reason) for reason in filter(None, reasons)}
        return reasons

    return run


@pytest.mark.parametrize("chinese", [False, True])
def test_the_first_of_its_copies_stays(verdicts, chinese):
    first = text(0, chinese)
    respelt = first.upper().replace(" ", "\u3000 ").replace("，", " ,").replace("A", "Ａ")
    half = first[: len(first) // 2] + text(1, chinese, 40)
    records = [first, text(2, chinese), respelt, first[:30] + "某" + first[33:] + " Share this", half]
    assert verdicts(records) == [None, None, "exact copy", "near copy", None]


def test_no_turn_of_a_long_conversation_is_lost(verdicts):
    def talk(*exchanges):
        return {"messages": [turn for exchange in exchanges for turn in chat(*exchange)["messages"][1:]]}

    shared = [(text(number), text(-number - 1)) for number in range(6)]
    longer = [talk(*shared, (text(seed, words=10), text(seed + 1, words=10))) for seed in (20, 30)]
    orders = talk(*((f"Add item {number}.", "Done, I have put that on your shopping list.") for number in range(8)))
    looping = talk(shared[0], ("Go on.", "and so on " * 40))
    records = [talk(*shared), *longer, orders, longer[0], looping]
    assert verdicts(records) == [None, None, None, None, "exact copy", "repetition"]


def test_conversations_pairs_and_prompts_are_copies_only_if_every_part_is(verdicts):
    question, reply = text(1, words=400), text(2)
    pair = {"prompt": question, "chosen": reply, "rejected": "No."}
    records = {
        "first": (chat(question, reply), None),
        "same system prompt": (chat("Hi", "Hello"), None),
        "other reply": (chat(question, "No."), None),
        "other sign": (chat(question, "No?"), None),
        "other question": (chat("Why?", reply), None),
        "other system prompt": (chat(question, reply, "Be brief."), None),
        "edited": (chat(question + " Thanks", reply + " Bye"), "near copy"),
        "as ShareGPT": (
            {
                "system": text("system", words=300),
                "conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "HELLO"}],
            },
            "exact copy",
        ),
        "pair": (pair, None),
        "other rejected": (pair | {"rejected": "so " * 99}, None),
        "swapped": (pair | {"chosen": "No.", "rejected": reply}, None),
        "edited pair": (pair | {"chosen": reply + " Bye"}, "near copy"),
        "prompt": ({"prompt": "2 + 2?", "gt": 4}, None),
        "same prompt": ({"prompt": "2+2?", "gt": 4, "id": 7}, "exact copy"),
        "no reply": ({"text": " "}, "nothing to train on"),
    }
    assert dict(zip(records, verdicts([record for record, _ in records.values()]), strict=True)) == {
        name: reason for name, (_, reason) in records.items()
    }


def test_a_shared_instruction_or_reasoning_makes_no_copy(verdicts):
    labelled = [{"instruction": text(0, True), "input": text(n, True, 5), "output": "正面"} for n in range(1, 5)]
    prompts = [{"prompt": f"{text(1, words=300)} {text(n, words=9)}"} for n in range(2, 6)]
    reasoned = [chat("Is it?", f"{text(2)} So it is {end}") for end in ("yes", "no", "14", "49")]
    assert not any(
        verdicts([*labelled, *prompts, *reasoned, "Sum 1 23 now", "Sum 12 3 now", {"prompt": "a", "gt": "b"}])
    )


def test_a_passage_with_many_questions_is_found_and_a_stock_phrase_is_not(verdicts, tmp_path):
    items = [{"subject": "maths", "context": text(0), "question": "下列说法正确的是"} for _ in range(6)]
    items += [{"subject": "places", "question": "法国的首都是哪座城市？"}, {"question": text(1)}]
    (tmp_path / "test.json").write_text(json.dumps({"data": items}))
    stock = " ".join(text(1).split()[:13])
    records = [
        text(0),
        chat("Go", "On", system="法国的首都是哪座城市"),
        f"{PROSE}下列说法正确的是",
        f"{stock} {text(2)}",
    ]
    assert verdicts(records, "--against", tmp_path / "test.json") == ["test overlap"] * 2 + [None] * 2


def test_a_rerun_restores_its_own_files_and_spares_the_users(cli, tmp_path):
    data = tmp_path / "a.jsonl"
    data.write_text(json.dumps(chat("Hi", "Hello")["messages"]) + "\n" + json.dumps(chat("hi", "hello")["messages"]))
    for _ in range(2):
        cli("clean", data, "--out", tmp_path / "out")
        assert lines_of(tmp_path / "out/kept/0-a.jsonl") == [chat("Hi", "Hello")]
        (tmp_path / "out/kept/0-a.jsonl").unlink()
    (tmp_path / "out/kept/mine.jsonl").touch()
    with pytest.raises(InputError, match="did not write"):
        cli("clean", data, "--out", tmp_path / "out", "--no-rules")


def test_the_rules_take_junk_and_leave_code_tables_poems_and_short_chats(verdicts):
    junk = {
        "Click here to win a prize! " * 30: "repetition",
        "点击这里领取大奖！" * 30: "repetition",
        " ".join(random.Random(0).choices(["buy", "cheap", "pills", "now", "best", "free"], k=90)): "repetition",
        PROSE.encode().decode("gbk", "replace"): "mojibake",
        PROSE.encode().decode("latin-1"): "mojibake",
        "It’s a café, isn’t it? Très bien.".encode().decode("cp1252"): "mojibake",
        PROSE.encode("gbk").decode(errors="replace"): "mojibake",
        PROSE.encode("gbk").decode("latin-1"): "mojibake",
        "ha" * 2000 + " so it is": "hardly any text",
        "404": "hardly any text",
        base64.b64encode(random.Random(0).randbytes(900)).decode() + " end of file": "hardly any text",
    }
    truths = "\n".join(" | ".join(row) for row in itertools.product(("True", "False"), repeat=4))
    sound = [
        TABLE,
        truths,
        CODE,
        POEM,
        PROSE,
        "Très bien, à côté du café.",
        "Привет, как твои дела?",
        chat("Hi", "好", ""),
    ]
    assert verdicts([*junk, *sound]) == [*junk.values(), *[None] * len(sound)]
    assert not any(verdicts([*junk, *sound], "--no-rules"))


def test_what_overlaps_a_test_set_goes_and_the_items_are_named(verdicts, tmp_path):
    instruction = "Read the question with care and choose the one best answer from all of those below. "
    items = [
        {"question": instruction + text(f"q{n}", n % 2, 30), "answer": "The answer is the first one."} for n in range(9)
    ]
    tests = write_jsonl(tmp_path / "test.jsonl", [*items, {"premise": "该物品用气泡纸包着。", "label": 0}])
    records = [
        f"{text(0)} {text('q2', False, 30)[40:].upper()} {text(1)}",
        chat(text("q5", True, 30).replace("，", " "), "不知道"),
        f"{PROSE}该物品用气泡纸包着，{POEM}",
        f"{instruction} The answer is the first one. {text(2)}",
    ]
    assert verdicts(records, "--against", tests) == ["test overlap"] * 3 + [None]
    summary = json.loads((tmp_path / "out/clean.json").read_text())["summary"]
    assert summary["test_items"] == [f"{tests}, line {number}" for number in (3, 6, 10)]


def test_recurring_lines_are_reported_and_taken_out_on_request(verdicts, cli, tmp_path):
    menu, notice = "Home | About us | Contact", "本网站使用 Cookie，继续浏览即表示同意。"
    bodies = [f"{text(number, number % 2)}\nimport numpy as np\n    return 0\n}}\n李白" for number in range(20)]
    records = [{"Content": f"{menu}\r\n{body}\n{notice}", "site": "a"} for body in bodies] + [f"{menu}\n{notice}"]
    assert not any(verdicts(records))
    assert f"21 times  {menu}" in cli("clean", tmp_path / "in.jsonl", "--out", tmp_path / "out")
    assert verdicts(records, "--strip-boilerplate") == [None] * 20 + ["hardly any text"]
    assert lines_of(*tmp_path.glob("out/kept/*")) == [{"Content": body, "site": "a"} for body in bodies]


def test_any_format_gives_the_tokens_that_train_would_read(cli, tmp_path, trained_run):
    (source := tmp_path / "raw").mkdir()
    (source / "a.txt").write_text(f"{text(0)}\r\n{text(0)}\r\n{POEM[:12]}\r\n", "utf-16")
    (source / "b.csv").write_bytes(f'id;Text\n1;"{text(1)}\n{PROSE}"\n'.encode("utf-8-sig"))
    (source / "c.json.gz").write_bytes(
        gzip.compress(json.dumps({"data": [{"text": text(2)}, {"text": text(0)}]}).encode())
    )
    (source / "d.jsonl").write_text('{"text": "cut off\n')
    before = {path: path.read_bytes() for path in source.iterdir()}
    summary = cli("clean", source, "--out", tmp_path / "out", "--skip-bad", "--json")
    assert summary["removed"] == {"exact copy": 2, "bad record": 1}
    wanted = write_jsonl(tmp_path / "wanted.jsonl", [text(0), POEM[:12], f"{text(1)}\n{PROSE}", text(2)])
    stores = [
        cli("prepare", data, "--tokenizer", trained_run, "--json")
        for data in (wanted, tmp_path / "out/kept", tmp_path / "out")
    ]
    assert len({store["fingerprint"] for store in stores}) == 1
    assert before == {path: path.read_bytes() for path in source.iterdir()}
    for out, message in (
        (source, "never changed"),
        (source / "out", "would be read too"),
        (trained_run, "did not write"),
    ):
        with pytest.raises(InputError, match=message):
            cli("clean", source, "--out", out)


def test_the_result_is_the_same_on_any_cores_and_after_a_kill(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("minimind_ds.data.clean.cleaner.MIN_BYTES_A_WORKER", 1)
    data = write_jsonl(tmp_path / "a.jsonl", [text(n % 2500, n % 2, 150) + " more" * (n % 3) for n in range(4000)])
    assert cli("clean", data, "--out", tmp_path / "one", "--workers", 1, "--json")["kept"] == 2500
    command = ["clean", data, "--out", tmp_path / "three", "--workers", 3]
    with started([*CLI, *command], fresh=True) as process:
        wait_for((tmp_path / ".three.partial/work/spool").exists)
        process.send_signal(signal.SIGKILL)
        process.wait()
    cli(*command)
    for name in ("kept/0-a.jsonl", "removed.jsonl", "clean.json"):
        assert (tmp_path / "three" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
    written = (tmp_path / "three/clean.json").stat().st_mtime_ns
    cli(*command)
    assert (tmp_path / "three/clean.json").stat().st_mtime_ns == written


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(max_size=40) | st.sampled_from([POEM, CODE]), min_size=1, max_size=8))
def test_cleaning_again_removes_nothing(verdicts, texts):
    kept = [one for one, reason in zip(texts, verdicts(texts), strict=True) if reason is None]
    assert not kept or not any(verdicts(kept))


def test_prepare_and_train_point_here_when_there_are_many_copies(cli, tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [text(number % 60, words=5) for number in range(100)])
    assert "about 40% of the documents are exact copies" in cli("prepare", data, "--json")["notes"][0]
    train(data, tmp_path / "run", valid=write_jsonl(tmp_path / "b.jsonl", [text(999)]), steps=1)
    assert "`minimind-ds clean` removes them" in capsys.readouterr().err


def test_datatroves_output_is_read_as_it_is(cli, tmp_path):
    """These are the fields and the name that its JsonlWriter gives."""
    records = [{"text": text(n), "id": f"a.jsonl/{n}", "metadata": {"file_path": "/data/a.jsonl"}} for n in range(9)]
    (tmp_path / "00000.jsonl.gz").write_bytes(
        gzip.compress("".join(json.dumps(one) + "\n" for one in records).encode())
    )
    facts = cli("prepare", tmp_path, "--json")
    assert (facts["documents"], facts["notes"]) == (9, [])


def test_keeping_nothing_is_a_failure(cli, tmp_path):
    assert cli("clean", write_jsonl(tmp_path / "a.jsonl", ["- - -"]), "--out", tmp_path / "out", "--json", status=1)


@pytest.mark.parametrize("flags", [[], ["--no-rules"]])
def test_an_edit_of_the_result_is_never_undone(cli, tmp_path, flags):
    words = ["clean", write_jsonl(tmp_path / "a.jsonl", [POEM, CODE]), "--out", tmp_path / "out"]
    cli(*words)
    (kept,) = tmp_path.glob("out/kept/*")
    for edited in (kept.read_bytes().replace(b"text", b"TEXT"), kept.read_bytes() + b'{"text": "mine"}\n'):
        kept.write_bytes(edited)
        with pytest.raises(InputError, match="was changed after `clean` wrote it"):
            cli(*words, *flags)
        assert kept.read_bytes() == edited
