"""Whether a reply's final answer is the right one. The right one's kind decides how the two are compared."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from typing import NamedTuple

from minimind_ds.rewards import labels, mathematics
from minimind_ds.rewards.dates import dates_in
from minimind_ds.rewards.final_answer import (
    HEDGE,
    LINK,
    MAX_CLAIMS,
    Claim,
    bare,
    claims_of,
    is_denied,
    normalised,
    sentences_of,
    spoken_part,
)
from minimind_ds.rewards.numbers import Number
from minimind_ds.rewards.results import judge_number, last_results, only_number

# Letters and digits with at most the signs that join a code. As a formula, AB-120 would equal BA-120.
CODE = re.compile(r"[\w./:#-]+")
# Digits that are no amount, such as the postal code 00501; or one letter joined to them, as in 5g.
NO_AMOUNT = re.compile(r"0\d+|\d+[A-Za-z]")
TERM = r"([\d.]*[a-zπ]|\d+)"
CALCULATION = re.compile(r"[\d)}] ?=")


class Expected(NamedTuple):
    """The right answer: what to compare it with, and whether a claim gives it. None says that it gives no answer."""

    text: str
    judge: Callable[[Claim], bool | None]
    prepared: Callable[[str], str] = str  # makes a reply ready for `judge`
    whole: str = ""  # as the record has it


def _is_formula(text: str) -> bool:
    """It has a sign of mathematics, and no words."""
    if re.search(r"\\[A-Za-z]|\^", text):
        return True
    has_words = re.search(r"[A-Za-z]{3}|[^\x00-\x7fπ√∞±×÷≤≥∪]", re.sub("sqrt|sin|cos|tan|log|exp", "", text))
    if has_words or re.search(r"[-+*/=<>,]$|^[\d.]+ - [\d.]+$", text):  # such as C++, or a range
        return False
    if CODE.fullmatch(text):  # such as x-1 or a/b, where each letter stands alone
        return bool(re.fullmatch(rf"-?{TERM}([-/]{TERM})*", text) and re.search(".[a-zπ]|[a-zπ].", text))
    return bool(re.search(r"[+*=<>,(\[{π√∞±×÷≤≥]| [-/] ", text))


def _judge_formula(expected: str, claim: Claim) -> bool | None:
    formulas = [claim.text] if claim.is_exact else re.findall(r"\$+([^$]+)\$+|\\\((.+?)\\\)", claim.text)
    formulas = ["".join(parts) for parts in formulas] or re.split(LINK, claim.text)[-1:]
    if not claim.is_exact and (HEDGE.search(claim.text) or re.search(r"\bnot\b|n't|不", claim.text)):
        return False
    given = bare(formulas[-1])
    if given.replace(" ", "") == expected.replace(" ", ""):
        return True
    return not (CODE.fullmatch(expected) and CODE.fullmatch(given)) and mathematics.are_equal(expected, given)


def _judge_date(expected: date, claim: Claim) -> bool | None:
    dates = dates_in(claim.text)
    stated = {one.value for one in dates if not is_denied(claim.text, one.start, one.end)}
    return stated == {expected} and not HEDGE.search(claim.text) if dates else None


def _label(text: str) -> Expected:
    label = labels.spelling(text)
    if re.fullmatch(r"[^\W\d_]+", label) and not HEDGE.search(label):
        return Expected(text, partial(labels.judge_label, label))
    return Expected(text, partial(labels.judge_label, labels.STAND_IN), partial(labels.with_stand_in, label=label))


def _sentence(text: str, result: Number) -> Expected:
    """A reply may give the sentence, or the number that it states. Another sentence with that number is neither."""
    label = _label(text)

    def judge(claim: Claim) -> bool | None:
        number = only_number(claim.text)
        return number.equals(result) if number else label.judge(claim)

    return label._replace(judge=judge)


def _by_kind(text: str, is_marked: bool, prompt: str) -> Expected:
    plain = bare(text)
    if (dates := dates_in(plain)) and (dates[0].start, dates[0].end) == (0, len(plain)):
        # If the prompt gives that date away, the task is to spell it in one way.
        is_given = dates[0].value in {one.value for one in dates_in(normalised(prompt))}
        return _label(plain) if is_given else Expected(plain, partial(_judge_date, dates[0].value))
    # What stands before an equals sign is a mere name, unless it makes the answer an equation.
    is_equation = "=" in plain and not re.match(r"\w+\s?=", plain) and re.search("[a-z]", plain.partition("=")[0])
    if not is_equation and not NO_AMOUNT.fullmatch(plain) and (number := only_number(plain)):
        if text.startswith("$") and text.count("$") == 1:
            number = number._replace(unit=number.unit or "dollar")
        return Expected(plain, partial(judge_number, number))
    words = len(re.findall(r"(?<![\\\w])[A-Za-z]{2,} |[\u4e00-\u9fff]", plain))
    is_sentence = words >= (2 if CALCULATION.search(plain) else 4)
    if is_sentence and not dates and (result := next(reversed(last_results(plain, 1)), None)):
        if is_marked or CALCULATION.search(plain):  # a worked solution, which a reply may word in its own way
            return Expected(plain, partial(judge_number, result))
        if text.endswith((".", "。")):
            return _sentence(text, result)
    if choice := re.fullmatch(r"\(?([A-J])[).]?", text):
        return Expected(plain, partial(labels.judge_choice, choice[1]))
    if verdict := re.fullmatch(f"({labels.YES}|{labels.NO})", labels.spelling(text)):
        return Expected(plain, partial(labels.judge_verdict, verdict[1]))
    if _is_formula(plain) and not text.endswith("*"):
        return Expected(plain, partial(_judge_formula, plain))
    return _label(text)


def expected_of(given: object, prompt: str = "") -> Expected | None:
    """From a record's answer, which may be a whole solution. None if that holds no answer."""
    if isinstance(given, bool):  # it has no words of its own, so any will do
        return Expected(str(given), partial(labels.judge_verdict, labels.YES if given else labels.NO))
    whole = str(given).strip()
    text = spoken_part(whole) or whole
    if claims := claims_of(text):
        exact = list(dict.fromkeys(claim.text for claim in claims if claim.is_exact))
        text = ", ".join(exact) if exact else claims[-1].text.strip()
    return _by_kind(text, bool(claims), prompt)._replace(whole=whole) if text else None


def is_right(reply: str, expected: Expected) -> bool:
    """Whether the reply's one final answer is the expected one."""
    if expected.whole and expected.whole in (reply.strip(), reply.rpartition("</think>")[2].strip()):
        return True
    text = expected.prepared(spoken_part(reply))
    claims = list(dict.fromkeys(claims_of(text)))
    if len(claims) > MAX_CLAIMS:
        return False
    if verdicts := [verdict for claim in claims if (verdict := expected.judge(claim)) is not None or claim.is_exact]:
        # An answer of several parts may have a box for each.
        joined = Claim(", ".join(claim.text for claim in claims), is_exact=True)
        return all(verdicts) or (len(claims) > 1 and "," in expected.text and bool(expected.judge(joined)))
    backwards = (expected.judge(Claim(sentence, is_exact=False)) for sentence in reversed(sentences_of(text)))
    return bool(next((verdict for verdict in backwards if verdict is not None), False))


def share_right(reply: str, expected: Sequence[Expected]) -> float:
    """This is for a question of several parts. The reply has as many guesses as there are parts, and no more."""
    text = spoken_part(reply)
    if marked := [claim.text for claim in claims_of(text) if claim.is_exact]:
        text = ", ".join(marked)
    wanted = [only_number(one.text) for one in expected]
    count = len(list(filter(None, wanted)))
    given = last_results(text, count) if count else []
    if len(given) > count:
        return 0.0
    right = 0
    for number, answer in zip(wanted, expected, strict=True):
        if number is None:
            parts = re.split(r"[,;、。\n]|\. |\band\b|和", answer.prepared(text))
            guesses = [part for part in parts if part.strip() and not only_number(part)][-2 * len(expected) :]
            right += any(answer.judge(Claim(guess, is_exact=False)) for guess in guesses)
        elif found := next((one for one in given if one and one.equals(number)), None):
            given.remove(found)  # a number answers only one part
            right += 1
    return right / len(expected)
