"""The built-in tool: exact arithmetic. The expression is parsed and never run, and every number is bounded."""

from __future__ import annotations

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal, localcontext
from fractions import Fraction

MAX_CHARACTERS = 500
MAX_DIGITS = 1000
SHOWN_DECIMALS = 10  # of a result whose digits never end
SIGNS = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**"})
SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+")
# With no number after it, % is no remainder.
PERCENTAGE = re.compile(r"(?<![\w.])([\d.]+)(?: *%(?= *(?:$|[*/),]|[-+] ))|%(?= +[-+]))")
TOO_LARGE = f"a number has more than {MAX_DIGITS} digits"
ALLOWED = "use only numbers, + - * / // % **, brackets, sqrt, abs and round"


def _digits(value: Fraction) -> float:
    return math.log10(max(abs(value.numerator), value.denominator))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if abs(exponent) * Fraction(_digits(base)) > MAX_DIGITS or abs(exponent) > 10 * MAX_DIGITS:
        raise ValueError(TOO_LARGE)
    if exponent.denominator == 1:
        return base**exponent.numerator
    if base < 0:
        raise ValueError("a negative number has no real root")
    with localcontext() as context:
        context.prec = 60
        root = (Decimal(base.numerator) / base.denominator) ** (Decimal(exponent.numerator) / exponent.denominator)
        context.prec = 50  # so that 8 ** (1/3) is 2
        return Fraction(+root)


def _round(value: Fraction, places: Fraction = Fraction(0)) -> Fraction:
    """Halves go away from zero, as at school."""
    unit = _power(Fraction(10), Fraction(-int(places)))
    return math.floor(abs(value) / unit + Fraction(1, 2)) * unit * (-1 if value < 0 else 1)


OPERATIONS: dict[object, Callable[..., Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    "sqrt": lambda value: _power(value, Fraction(1, 2)),
    "abs": abs,
    "round": _round,
}


def _value(node: ast.expr, source: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()) if not isinstance(node.value, bool):
            # From its text, since a float would make 0.1 + 0.2 inexact.
            written = Decimal(ast.get_source_segment(source, node) or "")
            if abs(written.adjusted()) > MAX_DIGITS:
                raise ValueError(TOO_LARGE)
            return Fraction(written)
        case ast.BinOp(left, kind, right):
            operation, operands = OPERATIONS.get(type(kind)), [left, right]
        case ast.UnaryOp(sign, operand):
            operation, operands = OPERATIONS.get(type(sign)), [operand]
        case ast.Call(ast.Name(name), operands, []):
            operation = OPERATIONS.get(name)
        case _:
            operation = None
    if operation is None:
        raise ValueError(ALLOWED)
    result = Fraction(operation(*(_value(one, source) for one in operands)))
    if _digits(result) > MAX_DIGITS:
        raise ValueError(TOO_LARGE)
    return result


def _shown(value: Fraction) -> str:
    with localcontext() as context:
        context.prec = 4 * MAX_DIGITS
        decimal = Decimal(value.numerator) / value.denominator
        if Fraction(decimal) != value or -int(decimal.as_tuple().exponent) > 3 * SHOWN_DECIMALS:
            decimal = round(decimal, SHOWN_DECIMALS + max(0, -decimal.adjusted() - 1))
        return f"{decimal.normalize():f}"


def _in_python(expression: str) -> str:
    """Powers and percentages as people write them, in Python's syntax."""
    source = SUPERSCRIPTS.sub(r"**(\g<0>)", expression)
    # Unicode's plain form of 10₂ or of 1½ is another number.
    if any(unicodedata.category(one) == "No" for one in SUPERSCRIPTS.sub("", source)):
        raise ValueError(ALLOWED)
    source = unicodedata.normalize("NFKC", source).translate(SIGNS).strip().removesuffix("=")
    source = PERCENTAGE.sub(r"(\1/100)", source)
    if re.search(r"(?<! )% *[-+]|% *[-+] ", source):
        raise ValueError("this % could be a percentage or a remainder; write 10/100, or 7 % (-3)")
    return re.sub(r"(?<![\d._])0+(?=\d)", "", source)  # Python refuses 007


def calculator(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Such as 2 * (3 + 4)
    """
    if len(source := str(expression)) > MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {MAX_CHARACTERS} characters")
    source = _in_python(source)
    try:
        return _shown(_value(ast.parse(source, mode="eval").body, source))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except (SyntaxError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise ValueError(ALLOWED) from None
