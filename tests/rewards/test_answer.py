"""The answer checker pays a reply's one final answer, and nothing else."""

import sys

import pytest
from helpers import run
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.rewards import answer, mathematics
from minimind_ds.rewards.built_in import is_looping
from minimind_ds.rewards.final_answer import Claim, claims_of

GSM8K = "She makes 9 * 2 = $<<9*2=18>>18 every day.\n#### 1,018"


@pytest.mark.parametrize(
    ("expected", "reply", "reward"),
    [
        (GSM8K, "So it is $1018.", 1),
        (GSM8K, "1018 or 18", 0),
        (GSM8K, "<think>18</think>\\boxed{1,018.0}, after 3 tries", 1),
        (GSM8K, "<think>1018</think>No idea", 0),
        (7, "答案是７。", 1),
        (7, "17", 0),
        (7, "<think>maybe it is 7", 0),
        (".5", "It is 0.5", 1),
        (".5", "5", 0),
        (5, "Done.5", 1),
        ("A", "It is a cat, so C", 0),
        ("A", "A B C D", 0),
        ("A", "答案是A。", 1),
        (7, "-7", 0),
        (0, "3-3=0", 1),
        ("Paris", "It is paris.", 1),
        ("no", "I do not know", 0),
        (["北京", "42"], "北京", 0.5),
        ("6", "\\boxed{\\frac{1}{6}}", 0),
        ("6", "\\boxed{\\sqrt{6}}", 0),
        ("6", "\\boxed{2^{6}}", 0),
        ("6", "\\boxed{6\\pi}", 0),
        ("\\frac{2}{7}", "\\boxed{-\\frac{2}{7}}", 0),
        ("\\frac{2}{7}", "\\boxed{\\frac{2}{7} + 1}", 0),
        ("0", "\\boxed{20{,}000}", 0),
        ("20000", "\\boxed{20{,}000}", 1),
        ("\\dfrac{2}{7}", "\\boxed{\\frac{2}{7}}", 1),
        ("2/7", "\\boxed{\\frac{2}{7}}", 1),
        ("1/4", "\\boxed{0.25}", 1),
        ("35^\\circ", "\\boxed{35}", 1),
        ("\\$8", "\\boxed{8}", 1),
        ("40\\%", "\\boxed{40}", 1),
        ("4,\\!200", "\\boxed{4200}", 1),
        ("12\\text{ metres}", "\\boxed{12}", 1),
        ("Halve it to get $\\boxed{\\frac{\\sqrt{5}}{2}}$.", "\\boxed{\\frac{\\sqrt{5}}{2}}", 1),
        ("(2/7)", "答案是 2/7。", 1),
        ("(2/7)", "(1/7) (2/7) (3/7)", 0),
        ("6 (pears)", "She has 6 pears.", 1),
        ("yes", "yes or no", 0),
        ("no", "yes or no", 0),
        ("是", "不是", 0),
        ("正确", "不正确", 0),
        ("B", "The answer is B. I checked it.", 1),
        ("7", "#### Step 1\nAdd them. The answer is 7.", 1),
        ("1", "#### Step 1\nAdd them. The answer is 7.", 0),
        ("7", "\\boxed{7}\n\n#### Check\nIt fits.", 1),
        (" ", "Hello there.", 0),
        ("so \\boxed{}", "Hello there.", 0),
        (1e-05, "0.00001", 1),
        ("There are 6 pears in all.", "6", 1),
        ("25", "25 m²", 1),
        ("2", "25 m²", 0),
        ("1/2", "½", 1),
        ("2", "½", 0),
        ("5", "-$5", 0),
        ("3", "1e3", 0),
        ("3", "3万", 0),
        ("30000", "3万", 1),
        ("5 kg", "1.5 kg", 0),
        ("(B)", "(A) (B) (C) (D)", 0),
        (["3", "4"], "1 2 3 4 5 6 7 8 9", 0),
        ("9", "答案是9。", 1),
        ("Oslo", "It is not Oslo.", 0),
        (["12", "11"], "3 * 4 = 12, and 5 + 6 = 11.", 1),
        (391, "\\boxed{17 * 23}", 0),
        (391, "17 * 23", 0),
        (21, "The answer is 84/4.", 0),
        (391, "The answer is 17 × 23 = **391**.", 1),
        (6, "The answer is 6, because 2 and 3 make it.", 1),
        (6, "The answer is 6. Or maybe 7.", 0),
        (6, "The answer is 7. The answer is 6.", 0),
        (6, "It is 6, not 7.", 1),
        (6, "It is not 6.", 0),
        (6, "答案不是6。", 0),
        (6, "可能是5个，也可能是6个。", 0),
        (6, "5 or \\boxed{6}", 0),
        (6, "\\boxed{7}\n\nOn second thoughts, \\boxed{6}", 0),
        (6, "She has 6 pears. I hope that helps!", 1),
        (6, '<tool_call>{"name": "f", "arguments": {"x": 6}}</tool_call>', 0),
        (12, "答案是十二个。", 1),
        (32000, "三万二千", 1),
        ("5 kg", "5 g", 0),
        ("5 kg", "答案是5千克。", 1),
        ("40%", "0.4", 1),
        ("1/3", "0.3333333", 1),
        ("1/3", "0.33", 0),
        (11111111100, "11,111,111,101", 0),
        ("3, 5", "So $\\boxed{5}$ and $\\boxed{3}$.", 1),
        ("x^2 + 2x + 1", "It is $(x+1)^2$.", 1),
        ("是", "是的，它是质数。", 1),
        ("yes", "No. Or yes.", 0),
        ("北京", "中国的首都是北京。", 1),
        ("北京", "上海、北京、广州", 0),
        ("Oslo", "Paris London Oslo", 0),
        ("Oslo", "Oslo is the capital of Norway.", 1),
        ("Oslo", "The capital is **Oslo**. It lies on a fjord. Let me know if you need more!", 1),
        ("Oslo", "It is Oslo. It is Paris.", 0),
        ("Oslo", "Oslo is the capital of the country. Paris is the capital of the country.", 0),
        ("北京", "中国的首都是北京。它是一座历史悠久的城市。", 1),
        (18, "\\boxed{x != 18}", 0),
        (18, "\\boxed{x >= 18}", 0),
        (18, "The answer is x >= 18.", 0),
        (18, "The answer is less than or equal to 18.", 0),
        (18, "\\boxed{x=17, x=18}", 0),
        (18, "The answer is x=17, x=18.", 0),
        (18, "\\boxed{17=18}", 0),
        (18, "\\boxed{x = 2 * 9 = 18}", 1),
        ("x=2, y=3", "\\boxed{3}", 0),
        ("x=2, y=3", "\\boxed{x=99, y=3}", 0),
        ("x=2, y=3", "\\boxed{x = 2, y = 3}", 1),
        (5, "解答：小明有8个苹果，吃了3个。\n8-3=5\n所以还剩5个。", 1),
        (18, "Answer:\nShe sells 9 eggs a day. That makes 18 dollars.", 1),
        (18, "Answer: 18 dollars\nShe sells 9 eggs at 2 dollars.", 1),
        ("B", "The correct option is B.\n\nA is wrong, since C holds.", 1),
        ("B", "选B，因为A和C都不对。", 1),
        ("B", "B is wrong.", 0),
        ("x^2+1", "The answer is\n\\[\nx^2+1\n\\]", 1),
        ("3:45 PM", "The answer is 3:45 PM.", 1),
        (120, "The answer is 120 minutes (2 hours).", 1),
        ("yes", "Yes it is.", 1),
        (12, "答：一共有十二个。", 1),
        (18, "The answer is 17 apples, 18 apples", 0),
        (18, "答案是17个、18个", 0),
        (18, "\\boxed{18} is wrong. The answer is 20.", 0),
        (18, "\\boxed{18!}", 0),
        (18, "\\boxed{18 \\text{ squared}}", 0),
        (18, "\\boxed{18 hundred}", 0),
        ([2, 2], "2 and 7", 0.5),
    ],
)
def test_the_right_answer(expected, reply, reward):
    assert answer(completions=[reply], answer=[expected]) == [reward]


@given(
    st.integers(2, 10**12),
    st.sampled_from(["\\boxed{%s}", "The answer is %s.", "答案是%s。", "So she has %s.", "#### %s"]),
)
def test_only_the_number_itself_is_paid(number, form):
    right = [str(number), f"{number:,}", f"{number}.0", f"${number}$"]
    wrong = [
        f"-{number}",
        f"1/{number}",
        f"\\frac{{1}}{{{number}}}",
        f"\\sqrt{{{number}}}",
        f"2^{{{number}}}",
        str(number + 1),
    ]
    wrong += [f"{number + 1} or {number}", f"{number} or {number + 1}", f"{number + 1}, {number}", f"1 + {number}"]
    replies = [form % text for text in right + wrong]
    assert answer(replies, answer=[number] * len(replies)) == [1] * len(right) + [0] * len(wrong)


@given(
    st.text("0123456789\\{}^$/.,-e boxedfrac万(=", max_size=30),
    st.sampled_from(["7", "B", "yes", "Oslo", ["1", "a b c"]]),
)
def test_no_reply_makes_it_fail(reply, expected):
    assert 0 <= answer([reply], answer=[expected])[0] <= 1


def test_a_reply_that_loops_has_few_and_short_claims():
    assert set(claims_of("答案是18," * 3000)) == {Claim("18,", is_exact=False)}
    assert answer([" ".join(f"The answer is 18 of kind {'x' * size}." for size in range(99))], answer=[18]) == [0]


def test_it_has_trls_signature():
    call = {"role": "assistant", "content": "It is 4.", "tool_calls": [{"function": {}}]}
    result, said = {"role": "tool", "content": "4"}, {"role": "assistant", "content": "It is 4."}
    completions = [[said], [said], [call, result], [call, result, said | {"content": "Done."}], [call, result, said]]
    extras = {"prompts": [""] * 5, "trainer_state": object(), "log_metric": print}
    assert answer(completions=completions, solution=[4, 5, 4, 4, 4], **extras) == [1, 0, 0, 0, 1]


def test_a_comparison_that_never_ends_gives_0(monkeypatch):
    monkeypatch.setattr(mathematics, "TIMEOUT_SECONDS", 1)
    assert answer(["\\boxed{9^{9^{9^{9}}}}"], answer=["\\sqrt{2}"]) == [0]
    monkeypatch.undo()
    assert answer(["\\boxed{2^{1/2}}"], answer=["\\sqrt{2}"]) == [1]


def test_it_needs_no_torch():
    program = "import minimind_ds, sys; print(minimind_ds.rewards.answer(['7'], answer=[7]), 'torch' in sys.modules)"
    assert run([sys.executable, "-c", program]).stdout == "[1.0] False\n"


@pytest.mark.parametrize(
    ("text", "loops"),
    [("Well, " + "it is so. " * 5 + "it i", True), ("好" * 30, True), ("The sum is 1000000.", False), ("", False)],
)
def test_loops(text, loops):
    assert is_looping(text) == loops
