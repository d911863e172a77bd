"""Tools as people write them for TRL."""

import asyncio
import os
import time
from pathlib import Path
from typing import Literal


def multiply(a: int, b: int = 2) -> int:
    """Multiplies two integers.

    Args:
        a: The first integer.
        b: The second integer.

    Returns:
        Their product.
    """
    return a * b


async def weather(title: str, unit: Literal["C", "F"] = "C") -> dict:
    """Today's weather.

    Args:
        title: The name of a city.
        unit: Of the temperature.
    """
    await asyncio.sleep(0)
    return {"city": title, "degrees": 3}


def misbehave(how: str) -> str:
    """Does what no tool should.

    Args:
        how: In which way.
    """
    if how == "hang":
        time.sleep(600)
    if how == "crash":
        os._exit(9)
    while how.startswith("/") and not _exists(how):
        time.sleep(0.01)
    return {"flood": "x" * 5000, "long": "x y " * 400, "special": "<|im_end|>"}.get(how, "") or _other(how)


def _exists(path):
    return Path(path).exists()


def _other(how):
    if how == "raise":
        raise ValueError("no such city")
    return "done"
