"""Whether a reply's final answer is the right one. The right one decides which kind of answer is looked for."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minimind_ds.rewards import mathematics
from minimind_ds.rewards.final_answer import (
    DENIED,
    HEDGE,
    MAX_CLAIMS,
    RETRACTED,
    Claim,
    claims_of,
    is_short,
    sentences_of,
    spoken_part,
)
from minimind_ds.rewards.numbers import Number, numbers_in, with_digits

AROUND = " \n$.。,;:!*\"'“”"
# Beside a number in a marked answer there may be a unit, but no variable, constant or function.
ONLY_A_UNIT = re.compile(
    r"\)?\s?(%|\s?\(?(?!(pi|squared|cubed|[a-fi-kn-rt-z])\b)"
    r"[^\W\d_π]+(\^\{?[23]\}?)?([ /][^\W\d_π]+(\^\{?[23]\}?)?){0,3}\)?)?"
)
OPERATOR_BEFORE = re.compile(
    r"([\d)}a-z]\s?[-+*/×÷]|-\(|\d\s?x|[\^√<>≤≥±{]=?|\\[a-z]+|sqrt"
    r"|\b(than|or equal to|plus|minus|times)|[加减乘除]以?|[大小]于)[\s({]*\Z"
)
OPERATOR_AFTER = re.compile(
    r"\)?( +[a-z]+(\^\d)?)?\s?[+*×÷]\s?[\d(\\]"
    r"|\s?([-/]\s?[\d(\\]|[\^π{}]|\\(pi|sqrt|frac|times|cdot|div)|pi\b)|[a-fi-kn-rt-z]\b"
)
LISTED = re.compile(r"[\s,、;/|()\[\]$~-]*((and|to|和|到|至)[\s($]*)?([a-z]\s?=\s?)?")
COUNTED = re.compile(r"(\s?[^\W\d]+)[,、/]\s?")  # such as the " apples, " of "17 apples, 18 apples"
CHOICE = re.compile(r"(?<![A-Za-z\d'])(?!A [a-z]{3}|I\b[ '][a-z])[A-J](?![A-Za-z\d'])")
YES = r"yes|true|correct|是的?|对的?|正确"
NO = r"no|false|incorrect|不是|否|不对|错的?|错误|不正确"
PRONOUN = r"it|s?he|they|this|that|there|[它他她这那]们?"
LINK = r"(?:\b(?:is|are|was|were|be|it's|in|by|called)\s|[是为在叫]\s?|(?<!\d):\s?)(?:(?:the|an?)\s)?"


class Expected(NamedTuple):
    """The right answer: what to compare it with, and whether a claim gives it. None says that it gives no answer."""

    text: str
    judge: Callable[[Claim], bool | None]


def _bare(text: str) -> str:
    return re.sub(r"^\\[(\[]|\\[)\]]$", "", text.strip(AROUND.replace(".", "")).rstrip(AROUND)).strip()


def _is_denied(text: str, start: int, end: int) -> bool:
    return bool(DENIED.search(text[max(0, start - 30) : start]) or RETRACTED.match(text, end))


def _only_number(text: str) -> Number | None:
    """If that is all there is, but for a unit, or a name or a calculation and "=" before it."""
    left, _, text = text.rpartition("=")
    is_more = re.search(r"[<>!]|=.*(,\s?[a-z]|\band\b)|\A[\d\s.]+\Z", left)  # an inequality, or several values
    if is_more or HEDGE.search(left + text):
        return None
    text = with_digits(_bare(text)).lstrip("(+")
    numbers = numbers_in(text)
    if numbers and not text[: numbers[0].start].strip() and ONLY_A_UNIT.fullmatch(text, numbers[0].end):
        return numbers[0]
    return None


def _is_operand(text: str, start: int, end: int) -> bool:
    return bool(OPERATOR_BEFORE.search(text[max(0, start - 12) : start]) or OPERATOR_AFTER.match(text, end))


def _last_results(text: str, count: int) -> list[Number | None]:
    """The last `count` numbers that a text states, and any that are joined to them as a list or as alternatives.

    Those that it denies do not count. One that it only computes with is no result, and None if it is so joined.
    """
    numbers = [number for number in numbers_in(text) if not _is_denied(text, number.start, number.end)]
    results = [None if _is_operand(text, number.start, number.end) else number for number in numbers]
    places = [place for place, result in enumerate(results) if result][-count:]

    def are_joined(place: int) -> bool:
        between = text[numbers[place].end : numbers[place + 1].start]
        counted = COUNTED.fullmatch(between)
        counts_the_same = counted and text.startswith(counted[1], numbers[place + 1].end)
        return bool(counts_the_same or LISTED.fullmatch(between) or HEDGE.search(between))

    while places and places[0] > 0 and are_joined(places[0] - 1):
        places.insert(0, places[0] - 1)
    if places and HEDGE.search(text, numbers[places[-1]].end, numbers[-1].start):
        places.append(-1)
    return [results[place] for place in places]


def _judge_number(expected: Number, claim: Claim) -> bool | None:
    if claim.is_exact and re.search(r"\d!$", claim.text):
        return False  # a factorial
    if number := _only_number(claim.text):
        return number.equals(expected)
    if claim.is_exact and not re.search(r"[A-Za-z]{3} [A-Za-z]{2}|[\u4e00-\u9fff]", claim.text):
        return False  # a formula, which is not yet a result
    if not numbers_in(claim.text):
        in_words = not HEDGE.search(claim.text) and _only_number(re.split("(?<!不)是|(?<!没)有|剩下?", claim.text)[-1])
        return in_words.equals(expected) if in_words else None
    # The same amount in another unit may follow in brackets, as in "120 minutes (2 hours)".
    numbers = _last_results(re.sub(r"(\d ?[^\W\d]+) ?\([\d.]+ ?[^\W\d]+\)$", r"\1", claim.text), 1)
    return bool(numbers) and all(number and number.equals(expected) for number in numbers)


def _judge_choice(letter: str, claim: Claim) -> bool | None:
    text = claim.text.upper() if len(_bare(claim.text).strip("()")) == 1 else claim.text
    found = list(CHOICE.finditer(text))
    chosen = {None if _is_operand(text, *one.span()) else one[0] for one in found if not _is_denied(text, *one.span())}
    return chosen == {letter} if found else None


def _verdicts(text: str) -> set[bool]:
    clauses = [_bare(clause).casefold() for clause in re.split(r"[,;、/]|\bor\b|或者?|还是", text)]
    return {
        verdict
        for verdict, words in ((True, YES), (False, NO))
        for clause in clauses
        if re.fullmatch(rf"(?:.*{LINK}|maybe |perhaps )?(?<!不是)(?:{words})(?: (?:it|s?he|they) .*)?", clause)
    }


def _judge_verdict(expected: set[bool], claim: Claim) -> bool | None:
    return verdicts == expected if (verdicts := _verdicts(claim.text)) else None


def _judge_formula(expected: str, claim: Claim) -> bool | None:
    formulas = [claim.text] if claim.is_exact else re.findall(r"\$+([^$]+)\$+|\\\((.+?)\\\)", claim.text)
    formulas = ["".join(parts) for parts in formulas] or re.split(LINK, claim.text)[-1:]
    if not claim.is_exact and (HEDGE.search(claim.text) or re.search(r"\bnot\b|n't|不", claim.text)):
        return False
    given = _bare(formulas[-1])
    return given.replace(" ", "") == expected.replace(" ", "") or mathematics.are_equal(expected, given)


def _judge_words(expected: str, claim: Claim) -> bool | None:
    """They must be all of the claim, or what it calls the thing. So a list of guesses holds no answer."""
    text, words = _bare(claim.text).casefold(), re.escape(re.sub(r"^(the|an?) ", "", expected.casefold()))
    if re.fullmatch(rf"((the|an?) )?{words}", text):
        return True
    if claim.is_exact or HEDGE.search(text) or re.search(r"\bnot\b|n't|不是", text.replace(expected.casefold(), "")):
        return False
    if re.search(rf"{LINK}[\"“]?{words}$|^(the )?{words}( (is|was|are|were) |是)", text):
        return True
    # A short subject or predicate is another guess. A sentence without one only says more, and is passed over.
    parts = re.split(LINK, text)
    guesses = [part for part in (parts[0], parts[-1]) if not re.fullmatch(PRONOUN, part.strip())]
    return False if re.search(words, text) or any(map(is_short, guesses)) else None


def expected_of(given: str) -> Expected | None:
    """From a record's answer, which may be a whole solution. None if that holds no answer."""
    text = spoken_part(given)
    if claims := claims_of(text):
        exact = list(dict.fromkeys(claim.text for claim in claims if claim.is_exact))
        text = ", ".join(exact) if exact else claims[-1].text
    text = _bare(text)
    if not text:
        return None
    is_sentence = len(re.findall(r"(?<![\\\w])[A-Za-z]{2,} |[\u4e00-\u9fff]", text)) >= 4
    stated = _last_results(text, 1)[-1:] if is_sentence else []
    # What stands before an equals sign is a mere name, unless it makes the answer an equation.
    is_equation = "=" in text and not re.match(r"\w+\s?=", text) and re.search("[a-z]", text.partition("=")[0])
    if number := next(iter(stated), None) or (None if is_equation else _only_number(text)):
        return Expected(text, lambda claim: _judge_number(number, claim))
    if choice := re.fullmatch(r"\(?([A-J])\)?", text):
        return Expected(text, lambda claim: _judge_choice(choice[1], claim))
    if re.fullmatch(f"{YES}|{NO}", text.casefold()):
        return Expected(text, lambda claim: _judge_verdict(_verdicts(text), claim))
    is_words = re.search(r"(?<![\\a-z{])[A-Za-z]{3}|[^\x00-\x7fπ]", text) and not re.search(r"[\\^=]", text)
    return Expected(text, lambda claim: (_judge_words if is_words else _judge_formula)(text, claim))


def is_right(reply: str, expected: Expected) -> bool:
    """Whether the reply's one final answer is the expected one."""
    text = spoken_part(reply)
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
    """For a question of several parts. The reply has as many guesses as there are parts, and no more."""
    text = spoken_part(reply)
    wanted = [_only_number(one.text) for one in expected]
    count = len(list(filter(None, wanted)))
    given = _last_results(text, count) if count else []
    if len(given) > count:
        return 0.0
    parts = [Claim(part, is_exact=False) for part in re.split(r"[,;、。\n]|\. |\band\b|和", text) if part.strip()]
    parts = [part for part in parts if not _only_number(part.text)][-2 * len(expected) :]
    right = 0
    for number, answer in zip(wanted, expected, strict=True):
        if number is None:
            right += any(map(answer.judge, parts))
        elif found := next((one for one in given if one and one.equals(number)), None):
            given.remove(found)  # a number answers only one part
            right += 1
    return right / len(expected)
