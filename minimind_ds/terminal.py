"""Users' text on its way to a terminal, and keys on their way to any message."""

from __future__ import annotations

import os
import re

# All control characters but the tab and the newline, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECRET_VARIABLE = re.compile(
    r".*(SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET|AUTH|PRIVATE)_?(KEY|TOKEN)(_ID)?)", re.IGNORECASE
)
# Other keys and tokens may be a record's or a tokenizer's, as in DATA_KEY=content or EOS_TOKEN=</s>.
_DOUBTFUL_VARIABLE = re.compile(r".*(KEY|TOKEN)", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[a-z_.<|/>]{,19}")
# Keys that a user's code may have read from a file: OpenAI's and Hugging Face's forms, and a password in an address.
_SECRET_FORMS = re.compile(
    r"\b(sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,})|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^\s/@:]+:[^\s/@]+(?=@)"
)
MIN_SECRET_CHARACTERS = 6  # shorter values are stand-ins, such as "none", and would be found in ordinary words


def printable(text: str) -> str:
    """Spells control characters out, so that escape codes in the data cannot act on the terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _is_secret(name: str, value: str) -> bool:
    return bool(
        _SECRET_VARIABLE.fullmatch(name) or (_DOUBTFUL_VARIABLE.fullmatch(name) and not _PLAIN_WORD.fullmatch(value))
    )


def masked(message: str) -> str:
    """Without the keys and passwords that another library's error, or a server's, may repeat."""
    # Word by word, since a key that was pasted with a line break appears in errors with that break spelt out.
    words = [word for name, value in os.environ.items() if _is_secret(name, value) for word in value.split()]
    for secret in sorted(words, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARACTERS:
            message = message.replace(secret, "***")
    return _SECRET_FORMS.sub("***", message)
