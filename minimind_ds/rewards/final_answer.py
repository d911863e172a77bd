"""Find what a reply gives as its final answer, without looking at the right one."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

MAX_CHARACTERS = 20_000  # only a reply's end is searched
MAX_CLAIMS, MAX_CLAIM_CHARACTERS = 20, 300  # so that a reply that loops is judged as fast as any other
SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
# What only changes how LaTeX looks.
LOOKS = (
    (r"\\[dtc]frac", r"\\frac"),
    (r"(?<=\d)(\{,\}|,\\!\s*)(?=\d)", ","),
    (r"(?<=\d)\\,(?=\d{3})", ","),
    (
        r"\\(left|right|displaystyle)(?![a-z])|(?<!\\)\\[!,;]|\*\*(?!\s?\d+\s*$)(?=\S)(?<!\d\*\*)|(?<=\S)\*\*(?![\d(])",
        "",
    ),
    (r"\\(text|mathrm)\s*\{[\s~]*m\s*\}", " metres"),  # as a mere letter, it would be a variable
    (r"\\(text|textbf|textit|textnormal|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r"\2"),
    (r"\^\s*(\{\\circ\}|\\circ)|°", " degrees"),
    (r"\\([$%])", r"\1"),
    (r"(?<=\\\[|\$\$)\n|\n(?=\\\]|\$\$)", " "),
    (r"(?<!\\)\\ |\\q?quad|~|[^\S\n]+", " "),
)
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
TAGGED = re.compile(r"<answer>([^<]*)</answer>")
HASHES = re.compile(r"####([^\n#]*)\s*\Z")  # GSM8K's mark. With more lines after it, it is a Markdown heading
ANNOUNCED = re.compile(
    r"(?:\banswers?\s?(?:is|are|would be|should be|=)|答案(?:应该|就)?[是为]|(?P<label>\banswers?\s?:|答案?:)"
    r"|(?:\b(?:option|choice) is|(?<!不)选)(?=\s?\(?(?-i:[A-J])(?![a-z])))[\s:]*",
    re.IGNORECASE,
)
WORD = re.compile(r"[\u4e00-\u9fff]{1,2}|[^\s\u4e00-\u9fff]+")  # a Chinese word has about two characters
SENTENCE_END = re.compile(r"(?<!\b(?:Mt|St|Dr|Mr|Ms))(?<!\bMrs)[.!?](?=\s|$)|[。\n]")
LINK = (
    r"(?:\b(?:is|are|was|were|be|it's|in|by|called)\s|[是为在叫]\s?|(?<!\d):\s|(?<=[\u4e00-\u9fff]):)(?:(?:the|an?)\s)?"
)
AROUND = " \n$.。,;:!*\"'“”"
REASON = re.compile(r"\b(because|since|which|as)\b|因为|由于")
HEDGE = re.compile(
    r"\b(or|maybe|perhaps|possibly|either|alternatively|could be|might be)\b|或|也许|可能|还是", re.IGNORECASE
)
_FILLER = r"[\s$.,;。()\\\[\]]*"
HEDGE_AFTER = re.compile(rf"{_FILLER}(?:(?:but|it|但|也)\s?)*(?:{HEDGE.pattern})", re.IGNORECASE)
HEDGE_BEFORE = re.compile(r"(?:\bor|或者?|还是)[\s$(\\\[]*\Z")
DENIED = re.compile(
    r"(\bnot|n't|\bnever|\\neq?|≠| !=|不是|不等于|不为|并非|不)(\s(be|equal( to)?|the|an?))?[\s$(]*\Z", re.IGNORECASE
)
RETRACTED = re.compile(r"[\s$)]*(is (wrong|incorrect|not (right|correct))\b|不对|不正确|是错)")


class Claim(NamedTuple):
    """A piece of text that gives the answer."""

    text: str
    is_exact: bool  # whether it was marked as being the answer and nothing else


def normalised(text: str) -> str:
    """One spelling for full-width characters, superscripts, fractions and LaTeX."""
    text = SUPERSCRIPTS.sub(lambda found: f"^{{{found[0]}}}", text)
    text = VULGAR_FRACTION.sub(lambda found: r"\frac{{{}}}{{{}}}".format(*_plain(found[0]).split("⁄")), text)
    text = _plain(text).replace("−", "-")
    for pattern, replacement in LOOKS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def is_short(text: str) -> bool:
    """Whether it could be an answer and nothing else."""
    return len(WORD.findall(text)) <= 3


def bare(text: str) -> str:
    """Without the punctuation and the marks of mathematics around it."""
    return re.sub(r"^\\[(\[]|\\[)\]]$", "", text.strip(AROUND.replace(".", "")).rstrip(AROUND)).strip()


def is_denied(text: str, start: int, end: int) -> bool:
    """Whether the text says that what stands there is not the answer."""
    return bool(DENIED.search(text[max(0, start - 30) : start]) or RETRACTED.match(text, end))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def spoken_part(reply: str) -> str:
    """What the reply says aloud: no thought, not even one that was cut off, and no tool call or made-up result."""
    words = re.split("<think>|<tool_call>|<tool_response>", reply.rpartition("</think>")[2], maxsplit=1)[0]
    return normalised(words[-MAX_CHARACTERS:])


def _boxes(text: str) -> Iterator[tuple[str, int, int]]:
    """Each one's content, start and end."""
    end = 0
    while opening := BOX.search(text, end):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, opening.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                break
        if depth:
            return
        end = brace.end()
        yield text[opening.end() : brace.start()], opening.start(), end


def _sentence_at(text: str, start: int) -> tuple[str, int]:
    limit = min(len(text), start + MAX_CLAIM_CHARACTERS)
    end = SENTENCE_END.search(text, start, limit)
    return text[start : end.start() if end else limit], end.end() if end else limit


def _alternative_after(text: str, end: int) -> Iterator[Claim]:
    if hedge := HEDGE_AFTER.match(text, end):
        yield Claim(_sentence_at(text, hedge.end())[0], is_exact=False)


def claims_of(text: str) -> list[Claim]:
    """Returns all that a normalised text offers as its answer. Each must be right, so to offer two is to earn nothing.

    A marked answer comes first, and else one after words such as "the answer is".
    """
    marked = list(_boxes(text)) or [(one[1], *one.span()) for form in (TAGGED, HASHES) for one in form.finditer(text)]
    claims: list[Claim] = []
    for content, start, end in marked:
        before = text[max(0, start - 40) : start]
        claims.append(Claim("" if is_denied(text, start, end) else content.strip(), is_exact=True))
        others = list(_alternative_after(text, end))
        if hedge := HEDGE_BEFORE.search(before):
            others.append(Claim(before[: hedge.start()], is_exact=False))
        claims += [other for other in others if "boxed" not in other.text]
    if claims:
        return claims
    for announcement in ANNOUNCED.finditer(text):
        sentence, end = _sentence_at(text, announcement.end())
        said = REASON.split(ANNOUNCED.split(sentence, maxsplit=1)[0])[0]
        is_heading = announcement["label"] and not is_short(said) and end < len(text)  # the working follows it
        if re.search(r"\w", said) and not is_heading:
            claims += [Claim(said, is_exact=False), *_alternative_after(text, end)]
    return claims


def sentences_of(text: str) -> list[str]:
    """This is for a text that marks no answer.

    A sentence that only adds an alternative stays with the one before it.
    """
    sentences: list[str] = []
    for sentence in filter(str.strip, SENTENCE_END.split(text)):
        if sentences and HEDGE_AFTER.match(sentence):
            sentences[-1] += f", {sentence}"
        else:
            sentences.append(sentence)
    return sentences
