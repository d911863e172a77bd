"""Which number a claim gives as its result, as against those that it computes with, denies or has inside a code."""

from __future__ import annotations

import re

from minimind_ds.rewards.final_answer import HEDGE, Claim, bare, is_denied
from minimind_ds.rewards.numbers import Number, numbers_in, unit_of, with_digits

# Words that may follow a number. Letters with no vowel may be variables, so they must be a unit that we know.
UNIT_WORDS = re.compile(r"\)?\s?(%|\(?[^\W\d_π]+(\^\{?[23]\}?)?([ /][^\W\d_π]+(\^\{?[23]\}?)?){0,3}\)?)?")
NOUN = re.compile(r"(?!(?:squared|cubed)$)(?=.*[aeiouy])[a-z]{3,}|in|of", re.IGNORECASE)
NUMBERED_LABEL = re.compile(r"(?!.*[是为有剩共约于了得])(?=.*\d)[\w/:#-]{2,8}")  # such as 星期1, which is no sentence
# Such as Type 2 and Hepatitis B, as against Option B.
NAMED_BY_A_WORD = re.compile(
    r"(?!(?i:option|choice|answer|result|total|about|only|exactly|just|so|thus|therefore|is|its) )[A-Za-z]+ (\d+|[A-J])"
)
BOUND = r"以[上下内外前后]|\b(ago|later)\b"  # after an amount, it makes another answer of it
ORDINAL_ENDINGS = ("st", "nd", "rd", "th")
OPERATOR_BEFORE = re.compile(
    r"([\d)}a-z]\s?[-+*/×÷]|-\(|\d\s?x|[\^√<>≤≥±{]=?|\\[a-z]+|sqrt"
    r"|\b(than|or equal to|plus|minus|times)|[加减乘除]以?|[大小]于)[\s({]*\Z"
    r"|(\d[:.年月百千万亿]|[A-Z]-)\Z"  # within a time, a version, a date or a code
)
OPERATOR_AFTER = re.compile(
    r"\)?( +[a-z]+(\^\d)?)?\s?[+*×÷]\s?[\d(\\]"
    r"|\s?([-/]\s?[\d(\\]|[\^π{}]|\\(pi|sqrt|frac|times|cdot|div)|pi\b)"
    r"|\s?[^\W\d]{0,3}以[上下内外]|[:.年月]\d|_|\+|-[A-Za-z]\b"
)
LISTED = re.compile(r"[\s,、;/|()\[\]$~-]*((and|to|和|到|至)[\s($]*)?([a-z]\s?=\s?)?")
COUNTED = re.compile(r"(\s?[^\W\d]+)[,、/]\s?")  # such as the " apples, " of "17 apples, 18 apples"


def _has_variable(text: str, end: int) -> bool:
    """Whether letters are joined to the number that ends there, as in 3ab or 4K, and are no unit."""
    letters = re.compile("[A-Za-z]+").match(text, end)
    return letters is not None and not unit_of(letters[0]) and letters[0] not in ORDINAL_ENDINGS


def only_number(text: str) -> Number | None:
    """If that is all there is, but for a unit, or a name or a calculation and "=" before it."""
    left, _, text = text.rpartition("=")
    is_more = re.search(r"[<>!]|=.*(,\s?[a-z]|\band\b)|\A[\d\s.]+\Z", left)  # an inequality, or several values
    if is_more or HEDGE.search(left + text) or re.search(BOUND, text):
        return None
    text = with_digits(bare(text)).lstrip("(+")
    numbers = numbers_in(text)
    if not numbers or text[: numbers[0].start].strip() or not UNIT_WORDS.fullmatch(text, numbers[0].end):
        return None
    number, noun = numbers[0], text[numbers[0].end :].strip(" ()")
    word = re.match("[A-Za-z]*", noun)[0]  # type: ignore[index]
    is_unit = not word or unit_of(word) or word in ORDINAL_ENDINGS or NOUN.fullmatch(word)
    return number._replace(noun=noun.casefold()) if is_unit and not _has_variable(text, number.end) else None


def is_operand(text: str, start: int, end: int) -> bool:
    """Whether what stands there is only a part of something larger."""
    before = text[max(0, start - 12) : start]
    return bool(OPERATOR_BEFORE.search(before) or OPERATOR_AFTER.match(text, end)) or _has_variable(text, end)


def last_results(text: str, count: int) -> list[Number | None]:
    """The last `count` numbers that a text states, and any that are joined to them as a list or as alternatives.

    Those that it denies do not count. One that it only computes with is no result, and None if it is so joined.
    """
    numbers = [number for number in numbers_in(text) if not is_denied(text, number.start, number.end)]
    results = [None if is_operand(text, number.start, number.end) else number for number in numbers]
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


def judge_number(expected: Number, claim: Claim) -> bool | None:
    """Returns None if the claim gives no number."""
    if re.search(r"\d!$", claim.text) and claim.is_exact:
        return False  # a factorial
    if number := only_number(claim.text):
        return number.equals(expected)
    if NUMBERED_LABEL.fullmatch(claim.text) or NAMED_BY_A_WORD.fullmatch(claim.text):
        return False
    if claim.is_exact and not re.search(r"[A-Za-z]{3} [A-Za-z]{2}|[\u4e00-\u9fff]", claim.text):
        return False  # a formula, which is not yet a result
    if not numbers_in(claim.text):
        in_words = not HEDGE.search(claim.text) and only_number(re.split("(?<!不)是|(?<!没)有|剩下?", claim.text)[-1])
        return in_words.equals(expected) if in_words else None
    # The same amount in another unit may follow in brackets, as in "120 minutes (2 hours)".
    numbers = last_results(re.sub(r"(\d ?[^\W\d]+) ?\([\d.]+ ?[^\W\d]+\)$", r"\1", claim.text), 1)
    return bool(numbers) and all(number and number.equals(expected) for number in numbers)
