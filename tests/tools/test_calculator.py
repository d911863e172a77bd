import enum
import json
from fractions import Fraction
from urllib.error import URLError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minimind_ds.tools.calculator import calculator
from minimind_ds.tools.functions import result_of


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("123456789012345678 * 1000", "123456789012345678000"),
        ("（１２＋3）×4÷8 =", "7.5"),
        ("100_005", "100005"),
        ("2^10 - 3² + 007", "1022"),
        ("1/3", "0.3333333333"),
        ("1/3 * 3", "1"),
        ("2/3e15", "0.0000000000000006666666667"),
        ("sqrt(16) + 8 ** (1/3) + abs(-1)", "7"),
        ("round(2.5) + round(1.005, 2)", "4.01"),
        ("-7 // 2 + 7 % 4", "-1"),
        (12, "12"),
        ("10⁶ + 5⁻¹", "1000000.2"),
        ("200 * 10% - 5", "15"),
        ("50 / 10%", "500"),
        ("7%4 + 7 % -3", "1"),
    ],
)
def test_results(expression, result):
    assert calculator(expression) == result


@given(st.integers(-(10**30), 10**30), st.integers(1, 10**30))
def test_it_is_exact(a, b):
    assert Fraction(calculator(f"({a} / {b} + 1) * {b} - 0.25")) == a + b - Fraction(1, 4)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("9**9**9", "more than 1000 digits"),
        ("1e999999999", "more than 1000 digits"),
        ("round(1, 10**9)", "more than 1000 digits"),
        ("10**999 * 10**999", "more than 1000 digits"),
        ("1/0", "division by zero"),
        ("200*10%-5", "a percentage or a remainder"),
        ("10₂", "use only numbers"),
        ("sqrt(-1)", "no real root"),
        ("1+" * 300, "more than 500 characters"),
        *(
            (text, "use only numbers")
            for text in ("__import__('os')", "x", "", "1,000", "1 << 9", "abs()", "0x1f", "1j")
        ),
    ],
)
def test_refusals(expression, message):
    with pytest.raises(ValueError, match=message):
        calculator(expression)


class Size(enum.Enum):
    LARGE = "large"


def order(count: int, /, size: Size = Size.LARGE, prices: tuple[float, ...] = (), note: str = "") -> list:
    return [count * 2, size.value, sum(prices), note]


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ({"count": "21"}, [42, "large", 0, ""]),
        ({"count": 1, "size": "large", "prices": "[1, 2]", "note": "[3]"}, [2, "large", 3, "[3]"]),
        ({"count": 1.0, "prices": ["1.5"], "note": 7}, [2, "large", 1.5, "7"]),
        ({"count": 1.5}, {"error": "count: Input should be a valid integer, got a number with a fractional part"}),
        ({"count": 1, "size": "huge"}, {"error": "size: Input should be 'large'"}),
    ],
)
def test_arguments_get_the_types_of_their_hints(arguments, result):
    assert json.loads(result_of(order, arguments).text) == result


class NoSuchCustomer(ValueError):
    pass


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ValueError("give a number"), "give a number"),
        (NoSuchCustomer("try another name"), "try another name"),
        (ConnectionError("password hunter2"), "ConnectionError"),
        (URLError("password hunter2"), "URLError"),
        (json.JSONDecodeError("password hunter2", "", 0), "JSONDecodeError"),  # a library's own kind of ValueError
        (TypeError("password hunter2"), "TypeError"),
    ],
)
def test_a_model_reads_only_what_a_tool_means_to_tell_it(error, told, capsys):
    def lookup():
        raise error

    assert json.loads(result_of(lookup, {}).text) == {"error": told}
    assert "hunter2" not in capsys.readouterr().err
