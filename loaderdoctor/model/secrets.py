"""Reports get pasted in public, so text taken from the user's program passes through here."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"
_SECRET_WORD = (
    r"(?:passw(?:or)?d|pwd|secret|token|api[_-]?key|access[_-]?key|credentials?|signature)"
)
SECRET_NAME = re.compile(rf"(?:{_SECRET_WORD}|(?<![a-z])(?:key|auth))(?![a-z])", re.IGNORECASE)
_FIELD_NAME = re.compile(r"(?<!api)(?<!api[_-])(?<!ss[_-])(?<!et[_-])key$", re.IGNORECASE)
_WORD = re.compile(r"[a-z_/]{,15}")
_SHORTEST_SECRET = 6
_PATTERNS = (
    r"(://[^\s/:@]*:)[^\s/@]+(?=@)",  # a password in a URL
    rf"([?&][\w-]*(?:{_SECRET_WORD}|key|sig)=)[^\s&'\"]+",  # a query parameter
    rf"({_SECRET_WORD}['\"]?\s*[=:]\s*['\"])[^'\"]{{{_SHORTEST_SECRET},}}",  # a quoted value
    rf"(--[\w-]*{_SECRET_WORD}[= ])[^\s'\"]+",  # a command-line flag
    r"(\bBearer )[\w.~+/=-]{8,}",
)
_SECRET_TEXT = [re.compile(pattern, re.IGNORECASE) for pattern in _PATTERNS]
known_values: set[str] = set()


def remember(name: str, value: object) -> None:
    """Hide `value` from now on, if it was passed under a name that suggests a secret."""
    if SECRET_NAME.search(name) and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        # Hiding key="images" would hide that word in every path.
        is_field_name = _FIELD_NAME.search(name) and _WORD.fullmatch(value)
        if not is_field_name:
            known_values.add(value)


def remember_arguments(words: Sequence[str]) -> None:
    """In `--api-key VALUE` and `wandb.token=VALUE`."""
    for word, following in zip(words, (*words[1:], ""), strict=True):
        name, equals, value = word.partition("=")
        if equals or (word.startswith("-") and not following.startswith("-")):
            remember(name, value if equals else following)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if name not in ("PWD", "OLDPWD") and value in text:
            remember(name, value)
    for value in sorted(known_values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    for pattern in _SECRET_TEXT:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text
