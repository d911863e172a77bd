"""The right answer's kind decides how a reply is compared with it."""

import pytest
from helpers import write_jsonl
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from minimind_ds.errors import InputError
from minimind_ds.rewards import answer
from minimind_ds.rewards.built_in import named

# A reference, the replies besides itself that are paid, and some that are not.
CASES = [
    (
        "2024-03-15",
        ["It was on March 15, 2024.", "2024年3月15日"],
        ["2023-03-16", "The answer is 2024-04-14.", "2024-03-15 or 2024-03-16", "It is not 2024-03-15."],
    ),
    ("2021年5月8日", [], ["1999年1月8日"]),
    ("the 4th of July 1976", [], ["the 9th of May 1976"]),
    ("03/04/2020", [], ["06/08/2020"]),
    ("2023/06/12", [], ["2023/12/06"]),
    ("9:45", ["It leaves at 9:45."], ["18:90"]),
    ("555-0142", [], ["556-0143"]),
    ("AB-120", ["\\boxed{ab-120}"], ["BA-120"]),
    ("1.2.10", [], []),
    ("v2.10", [], ["v2.1"]),
    ("R2D2", [], ["D2R2"]),
    ("E11.9", [], []),
    ("三国", [], ["三星"]),
    ("四川", [], ["四月"]),
    ("一致", [], ["一般"]),
    ("一万五", ["15000"], []),
    ("三分之一", ["1/3"], []),
    ("二十五", ["25"], []),
    ("百分之二十", ["20%"], []),
    ("The shop opens at 9 on weekdays.", ["9"], ["The shop burned down 9 years ago."]),
    ("Mt. Fuji", ["The answer is Mt. Fuji."], ["Fuji"]),
    ("The order has shipped. It arrives soon.", [], []),
    ("You can pay by card or in cash.", [], []),
    ("请在7天内申请退货", [], ["请在7天内完成付款"]),
    ("您好。请先重启路由器。", [], []),
    ("LABEL_1", [], []),
    ("top_up_failed", [], []),
    ("not_spam", [], ["spam"]),
    ("on", [], ["no"]),
    ("PR", [], ["RP"]),
    ("C++", ["It is C++."], ["C"]),
    ("billing", [], []),
    ("一般", [], []),
    ("3ab", [], ["\\boxed{3}"]),
    ("\\frac{1}{2^{60}}", [], ["\\boxed{\\frac{1}{2^{61}}}"]),
    ("\\frac{1}{2}gt", [], ["\\boxed{\\frac{1}{2}}"]),
    ("x+2h", [], ["\\boxed{x+2}"]),
    ("\\pi r^2 h", [], ["\\boxed{\\pi r^2}"]),
    ("2x+2", ["\\boxed{2(x+1)}"], []),
    ("12", ["\\boxed{12 \\text{ cm}}"], []),
    ("C", [], ["C++", "C#", "C-1"]),
    ("A*", [], ["A"]),
    ("the Eiffel Tower", ["Eiffel Tower", "<answer>The Eiffel Tower</answer>", "The answer is the Eiffel Tower."], []),
    ("0.5x", ["\\boxed{\\frac{x}{2}}"], ["0.5"]),
    ("5 box", ["5 boxes"], []),
    ("100元以上", [], ["100元以下", "100元"]),
    ("100", ["100元"], ["100元以上", "Type 100"]),
    ("3 days later", [], ["3 days ago"]),
    ("5 mg/kg", ["5"], ["5 mg/L"]),
    ("$100", ["100", "100 dollars"], ["€100"]),
    ("10 - 20", [], ["0 - 10"]),
    ("B", ["Option B"], ["Hepatitis B", "B站"]),
    ("$$", [], ["$"]),
    ("stock", [], ["in stock"]),
    ("在线", [], ["不在线", "线"]),
    ("yes", ["Yes, it is."], ["true"]),
    ("00501", [], ["501"]),
    ("45", [], ["9:45", "AB-45", "v1.45"]),
    ("3", ["三个"], ["三星", "3ab", "3G"]),
    ("2 apples", ["2"], ["2 pears"]),
    ("15000", ["1万5", "一万五千"], ["一万零五"]),
    ("3.5", ["三点五"], []),
    ("2\\sqrt{3}", ["\\boxed{\\sqrt{12}\\text{ cm}}"], []),
    ("So 3 + 4 = 7 pears are left.", ["She is left with 7."], ["She is left with 4."]),
]
PIECES = [
    "a",
    "b",
    "on",
    "no",
    "yes",
    "PR",
    "R",
    "C",
    "1",
    "2",
    "10",
    "-",
    "_",
    "+",
    "/",
    ":",
    ".",
    "三",
    "一",
    "国",
    "不",
    "线",
]
# A label has a letter that is no numeral. Numbers may be equal, however they are written.
LABELS = (
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=4)
    .map("".join)
    .filter(
        lambda label: label[0].isalnum() and label[-1].isalnum() and "+" not in label and set(label) - set("012三一-/.")
    )
)


@pytest.mark.parametrize(("reference", "paid", "unpaid"), CASES)
def test_kinds(reference, paid, unpaid):
    replies = [reference, *paid, *unpaid]
    rewards = answer(replies, answer=[reference] * len(replies))
    assert [reply for reply, reward in zip(replies, rewards, strict=True) if reward] == [reference, *paid]


@settings(max_examples=500)
@given(
    st.text(min_size=1)
    | st.lists(st.sampled_from([*PIECES, " ", " or ", "The answer is ", "。", "$", "!"])).map("".join)
)
def test_a_reply_that_equals_the_reference_is_paid(reference):
    assume(reference.strip())
    assert answer([reference, f"<think>Hm.</think>\n{reference}\n"], answer=[reference] * 2) == [1, 1]


@settings(max_examples=500)
@given(LABELS, st.data())
def test_another_label_is_never_paid(label, data):
    near = st.permutations(label).map("".join) | st.sampled_from([label[1:], label[:-1], f"{label}_a", f"不{label}"])
    other = data.draw(LABELS | near.filter(lambda one: one[:1].isalnum() and one[-1].isalnum()))
    # 12 is the same amount as 12线, and C.三 chooses C.
    assume(other.casefold() != label.casefold() and not other.isdecimal() and "C." not in label + other)
    assert answer([other, label], answer=[label, other]) == [0, 0]


def test_a_date_that_the_prompt_gives_must_be_spelt_as_asked():
    prompts = ["Write 15 March 2024 in ISO."] * 2
    assert answer(["15 March 2024", "2024-03-15"], prompts=prompts, answer=["2024-03-15"] * 2) == [0, 1]


@pytest.mark.parametrize(
    ("columns", "reward", "earned"),
    [
        ({"reward_model": {"ground_truth": {"target": ["Bombay", "Mumbai"]}}}, "answer", 1),
        ({"answer": {"value": "Bombay", "aliases": ["Mumbai"]}}, "answer", 1),
        ({"answers": {"text": ["Bombay", "Mumbai"], "answer_start": [0, 9]}}, "answer", 1),
        ({"gt": ["Bombay", "Mumbai"]}, "answer", 0.5),
        ({"answer": ["Bombay", "Mumbai"]}, "answer:any", 1),
        ({"answer": ["Bombay", "Mumbai"]}, "answer:all", 0.5),
        ({"gt": []}, "answer", None),
    ],
)
def test_several_answers(columns, reward, earned):
    replies = ["Mumbai", "<answer>Mumbai</answer>"]
    assert named(reward)(replies, **{name: [value] * 2 for name, value in columns.items()}) == [earned] * 2


def test_eval_asks_what_a_list_means_and_leaves_an_open_question_unscored(stage_files, tmp_path, cli):
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": "W?", "answer": ["a", "b"]}, {"question": "Hi", "gt": []}])
    words = ["eval", stage_files / "chat", "--data", data, "--max-new-tokens", 2, "--json", "--reward"]
    with pytest.raises(InputError, match=r"line 1: the right answer is a list.*answer:any.*answer:all"):
        cli(*words, "answer")
    figures = cli(*words, "answer:any")
    assert (figures["prompts"], figures["unscored_share"]) == (1, 0.5)
