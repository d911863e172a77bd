"""Numbers as people and models write them: with signs, separators, fractions, units and Chinese magnitudes."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import NamedTuple

MAGNITUDES = {
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
}
# Two numbers with different ones of these differ. Any other word after a number is taken for the thing counted.
UNITS = {
    name: names.split()[0]
    for names in (
        "mm 毫米 millimeter millimetre",
        "cm 厘米 centimeter centimetre",
        "m 米 meter metre",
        "km 千米 公里 kilometer kilometre",
        "inch inches 英寸",
        "ft foot feet 英尺",
        "mile 英里",
        "mg 毫克 milligram",
        "g 克 gram",
        "kg 千克 公斤 kilogram",
        "lb pound 磅",
        "ml 毫升 milliliter millilitre",
        "l 升 liter litre",
        "s second 秒",
        "min minute 分钟",
        "h hr hour 小时",
        "day 天",
        "week 周",
        "year 年",
        "cent",
        "euro 欧元",
        "dollar 美元",
        "yuan 元",
        "% percent",
    )
    for name in names.split()
} | {name: name for name in ("oz", "yd", "sq", "mph", "kph", "kb", "mb", "gb", "tb", "kw", "kwh", "hz", "am", "pm")}
CURRENCIES = {"€": "euro", "£": "lb", "¥": "yuan"}  # "pound" is filed under the weight, and $ also opens a formula
_CHINESE_UNITS = "|".join(sorted((name for name in UNITS if not name.isascii()), key=len, reverse=True))
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,400})(?:\.\d{1,400})?|(?<![\w.])\.\d{1,400}"
NUMBER = re.compile(
    rf"""(?<![A-Za-z\d^_])
    (?P<sign>(?<![)\]}}])(?:-\s?(?=[\\$¥€£])|-|负|negative\s|minus\s))?[$¥€£]?(?P<inner_sign>(?<=[$¥€£])-)?
    (?:(?P<whole>\d{{1,400}})?\s?\\frac\s?(?:\{{(?P<above>-?\d{{1,400}})\}}|(?P<above_digit>\d))
        \s?(?:\{{(?P<below>-?\d{{1,400}})\}}|(?P<below_digit>\d))
      |(?P<digits>{_DIGITS})(?:\s?/\s?(?P<divisor>\d{{1,400}})(?!\.?\d)
        |(?:[eE]|\s?(?:\\times|\\cdot|[×*x])\s?10\^)\{{?(?P<exponent>[-+]?\d{{1,3}})(?!\d)\}}?)?)
    (?P<magnitudes>(?:(?!{_CHINESE_UNITS})[百千万亿]){{1,4}}|\s(?:hundred|thousand|million|billion)\b)?
    (?=\s?(?P<unit>%|{_CHINESE_UNITS}|[A-Za-z]+)|)""",
    re.VERBOSE,
)
CHINESE_DIGITS = dict(zip("零一二三四五六七八九两0123456789", [*range(10), 2, *range(10)], strict=True))
MEASURE_WORDS = "个只本条张件人次岁块辆棵支名位倍"
_NUMERAL = f"(?!{_CHINESE_UNITS})[零一二两三四五六七八九十百千万亿]"
_CHINESE = f"(?![百千万亿])[0-9]{{0,20}}{_NUMERAL}(?:{_NUMERAL}|[0-9]){{0,40}}"
# Only a unit or a measure word may follow, since 三国 and 一般 are no numbers.
CHINESE_NUMBER = re.compile(
    rf"(?P<sign>负)?(?:(?P<percent>百分之)|(?P<below>{_CHINESE})分之)?(?P<whole>{_CHINESE})"
    rf"(?:点(?P<decimals>[零一二三四五六七八九]+))?(?P<unit>{_CHINESE_UNITS}|[{MEASURE_WORDS}])?"
)
ENGLISH_NUMBERS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
).split()
ROUNDED_DECIMALS = 6  # a decimal with this many places may stand for a fraction whose digits go on


class Number(NamedTuple):
    """One number in a text."""

    value: Fraction
    start: int
    end: int
    unit: str | None  # a value of UNITS
    decimals: int
    is_division: bool  # such as 84/4, which only repeats the question of what 84 by 4 is

    noun: str = ""  # what it counts, if the two are a whole answer

    def _counted(self, other: Number) -> str:
        """Returns the number's noun in the singular. Of a unit that both have, only what follows, such as /kg."""
        noun = re.sub(rf"^({_CHINESE_UNITS}|[a-z]+|%)", "", self.noun) if self.unit and other.unit else self.noun
        return re.sub(r"e?s?$|[{}]", "", noun.strip().lstrip(MEASURE_WORDS))

    def equals(self, expected: Number) -> bool:
        if (self.is_division and not expected.is_division) or len({self.unit, expected.unit} - {None}) > 1:
            return False
        if len({self._counted(expected), expected._counted(self)} - {""}) > 1:
            return False
        if {self.unit, expected.unit} == {"%", None}:
            percent, other = (self, expected) if self.unit else (expected, self)
            if percent.value == 100 * other.value:
                return True
        difference = abs(self.value - expected.value)
        is_rounded = max(self.decimals, expected.decimals) >= ROUNDED_DECIMALS
        return not difference or (is_rounded and difference * 10**6 < min(Fraction(1), 10 * abs(expected.value)))


def unit_of(word: str) -> str | None:
    """A value of UNITS. A capital letter is none, so that 5G is not five grams."""
    word = word.lower() if len(word) > 1 or word == "L" else word
    return UNITS.get(word) or (UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def _number(found: re.Match[str]) -> Number | None:
    digits = (found["digits"] or "").replace(",", "")
    above = Fraction(digits or found["above"] or found["above_digit"])
    below = int(found["divisor"] or found["below"] or found["below_digit"] or 1)
    if not below:
        return None
    value = (int(found["whole"] or 0) + above / below) * Fraction(10) ** int(found["exponent"] or 0)
    for magnitude in re.findall(r"[a-z]+|\S", found["magnitudes"] or ""):
        value *= MAGNITUDES[magnitude]
    return Number(
        value=-value if found["sign"] or found["inner_sign"] else value,
        start=found.start(),
        end=found.end(),
        unit=unit_of(found["unit"] or "")
        or next((name for sign, name in CURRENCIES.items() if sign in found[0]), None),
        decimals=len(digits.partition(".")[2]),
        is_division=below != 1 and (above / below).denominator == 1,
    )


def numbers_in(text: str) -> list[Number]:
    """Returns the numbers that are written in digits, in order."""
    return list(filter(None, map(_number, NUMBER.finditer(text))))


def _chinese_value(text: str) -> int:
    total = section = digit = 0
    for character in text:
        if character in CHINESE_DIGITS:
            digit = 10 * digit + CHINESE_DIGITS[character]
        elif character in "万亿":
            below = section + digit + (total if character == "亿" else 0)
            total, section, digit = total * (character == "万") + below * MAGNITUDES[character], 0, 0
        else:
            section, digit = section + (digit or 1) * MAGNITUDES.get(character, 10), 0
    if short := re.search("([百千万亿])[^零十百千万亿]$", text):  # 一万五 is 15,000
        digit *= MAGNITUDES[short[1]] // 10
    return total + section + digit


def with_digits(answer: str) -> str:
    """An answer that is one number in words, such as 十二个 or six, in digits. Within a sentence they are left."""
    words = answer.strip(" .。!").lower()
    if words in ENGLISH_NUMBERS:
        return str(ENGLISH_NUMBERS.index(words))
    if not (found := CHINESE_NUMBER.fullmatch(words)):
        return answer
    number = ("-" if found["sign"] else "") + str(_chinese_value(found["whole"]))
    if found["decimals"]:
        number += "." + "".join(str(CHINESE_DIGITS[digit]) for digit in found["decimals"])
    if found["below"]:
        number += f"/{_chinese_value(found['below'])}"
    return number + ("%" if found["percent"] else found["unit"] or "")
