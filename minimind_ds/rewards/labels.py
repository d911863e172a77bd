"""Whether a claim gives a label, a name, a choice or a verdict. None says that it gives no answer of that kind."""

from __future__ import annotations

import re

from minimind_ds.rewards.final_answer import HEDGE, LINK, Claim, bare, is_denied, is_short
from minimind_ds.rewards.results import NAMED_BY_A_WORD, is_operand

# It stands in a reply for the right answer, whose own full stops and words could be taken for the reply's.
STAND_IN = "ǂ"
CHOICE = re.compile(r"(?<![A-Za-z\d'_-])(?!A [a-z]{3}|I\b[ '][a-z])[A-J](?![A-Za-z\d'_+#*-])")
YES = r"yes|true|correct|是|对|正确"
NO = r"no|false|incorrect|不是|否|不对|错|错误|不正确"
PRONOUN = r"it|s?he|they|this|that|there|[它他她这那]们?"
# In a few words, only these say what the thing is called. So "in stock" and "在线" are labels of their own.
PLAIN_LINK = r"(?:\b(?:is|are|was|were|it's) |(?<=..)是|: |(?<=[\u4e00-\u9fff]):)(?:(?:the|an?) )?"
WRAPPERS = re.compile(r"""(["'`$])(.+)\1|“(.+)”|「(.+)」|《(.+)》|\((.+)\)""", re.DOTALL)


def spelling(text: str) -> str:
    """What two spellings of one label share. Signs stay, since C++ is not C and A* is not A."""
    for _ in range(2):  # a full stop may stand inside the quotes or outside
        text = re.sub(r"(?<=[^.。!,\s])[.。!,]$", "", text.strip())
        if (wrapped := WRAPPERS.fullmatch(text)) and re.search(r"\w", text):
            text = wrapped[wrapped.lastindex or 0]
    text = re.sub(rf"^([Tt]he|an?) (?=\w\w|{STAND_IN})", "", " ".join(text.split()))
    return re.sub(r" (?=[\u4e00-\u9fff])|(?<=[\u4e00-\u9fff]) ", "", text).casefold()


def with_stand_in(text: str, label: str) -> str:
    """`text`, with STAND_IN wherever the whole of `label` stands."""
    pattern = " ?".join(map(re.escape, label.split())) if not label.isascii() else re.escape(label)
    return re.sub(rf"(?i)(?<![a-z\d_\\]){pattern}(?![a-z\d_])", STAND_IN, text.replace(STAND_IN, "?"))


def judge_label(label: str, claim: Claim) -> bool | None:
    """It must be all of the claim, or what that calls the thing. So a list of guesses holds no answer."""
    text, words = spelling(claim.text), re.escape(label)
    if text == label:
        return True
    if claim.is_exact or HEDGE.search(text) or re.search(r"\bnot\b|n't|不[是在为叫]", text.replace(label, "")):
        return False
    if is_short(text):
        return bool(re.search(rf"{PLAIN_LINK}[\"“]?{words}[\"”]?$|^{words}是..", text))
    if re.search(rf"({LINK}|\b(on|at) )[\"“$]?{words}[\"”$]?$|^{words}( (is|was|are|were) |是)", text):
        return True
    # A short subject or predicate is another guess. A sentence without one only says more, and is passed over.
    parts = re.split(LINK, text)
    guesses = [part for part in (parts[0], parts[-1]) if not re.fullmatch(PRONOUN, part.strip())]
    return False if label in text or any(map(is_short, guesses)) else None


def judge_choice(letter: str, claim: Claim) -> bool | None:
    """The options have the letters A to J."""
    text = claim.text.upper() if len(bare(claim.text).strip("()")) == 1 else claim.text
    if re.fullmatch(r"[\w:/.]{2,4}", text) and not re.fullmatch(r"(选项|是)?[A-J](\..*|项|正确)?", text):
        return False  # another label, such as A股
    if NAMED_BY_A_WORD.fullmatch(text):
        return False
    found = list(CHOICE.finditer(text))
    chosen = {None if is_operand(text, *one.span()) else one[0] for one in found if not is_denied(text, *one.span())}
    return chosen == {letter} if found else None


def judge_verdict(accepted: str, claim: Claim) -> bool | None:
    """`accepted` is a pattern for the words that give the right verdict."""
    form = rf"(?:.*{LINK}|maybe |perhaps )??(?<!不是)({YES}|{NO})的?(?: (?:it|s?he|they) .*)?"
    clauses = (bare(clause).casefold() for clause in re.split(r"[,;、/]|\bor\b|或者?|还是", claim.text))
    verdicts = [found[1] for clause in clauses if (found := re.fullmatch(form, clause))]
    if not verdicts:
        return None
    agree = len({bool(re.fullmatch(YES, verdict)) for verdict in verdicts}) == 1
    return agree and any(re.fullmatch(accepted, verdict) for verdict in verdicts)
