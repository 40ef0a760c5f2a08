"""Validation of text labels. A categorical dtype exempts a column from all of it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

# Casefolded, and without "none", which is an ordinary category.
_PLACEHOLDERS = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "?", ".", "..", "--"}
    | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
_PROPER_NAMES = frozenset({"Na", "Nan", "Nat", "nat", "NAT"})  # which casefold to placeholders
_DASHES = frozenset("-\u2212\u2013\u2014")  # placeholders, unless "+" is a level too
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_MIN_SCREENED_LEVELS = 100
_BLANK = re.compile(rf"(?:\s|[\u200c\u200d]|{_INVISIBLE.pattern})*")


class LevelError(ValueError):
    """A level is invalid or unseen. It is no error if every row that has it is dropped."""


def normalize_text(text: str) -> str:
    """``text`` without differences of case, whitespace, Unicode form or a final period."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    return " ".join(text.casefold().split()).removesuffix(".")


def is_blank(level: Any) -> bool:
    return isinstance(level, str) and _BLANK.fullmatch(level) is not None


def find_blank_levels(levels: Sequence[Any]) -> list[int]:
    return [
        index
        for index, level in enumerate(levels)
        if isinstance(level, str) and not level[:1].isalnum() and is_blank(level)
    ]


def is_placeholder(text: str) -> bool:
    text = text.strip()
    return text in _DASHES or (text.casefold() in _PLACEHOLDERS and text not in _PROPER_NAMES)


def validate_text_levels(levels: Sequence[Any], name: str) -> None:
    """Raise LevelError for a missing-value placeholder, or for two spellings of one level."""
    if are_plain_and_distinct(levels):
        return
    texts = {level.strip(): level for level in levels if isinstance(level, str)}
    if not texts:
        return
    if placeholders := set(filter(is_placeholder, texts)) - (_DASHES if "+" in texts else set()):
        text = texts[min(placeholders)]
        raise LevelError(
            f"{name} contains the text {text!r}, which looks like a placeholder for a missing "
            f"value. Replace it with null, as null_values={text!r} does in Polars' read_csv, and "
            "pass missing='drop'. If it is a real level, use a categorical dtype."
        )
    level_by_key: dict[str, Any] = {}
    for level in levels:
        first = level_by_key.setdefault(normalize_text(str(level)), level)
        if first is not level:
            raise LevelError(
                f"{name} has the levels {describe_pair(first, level)}. Use one spelling. If they "
                "are distinct levels, use a categorical dtype."
            )


def are_plain_and_distinct(levels: Sequence[Any]) -> bool:
    """A sufficient test that many unequal levels are valid, which needs no loop in Python."""
    if len(levels) < _MIN_SCREENED_LEVELS or set(map(type, levels)) != {str}:
        return False
    joined = "|".join(levels)
    if not (joined.isascii() and joined.isprintable()):
        return False
    keys = f"|{joined}|".lower()
    if any(text in keys for text in ("| ", " |", "  ", ".|")):
        return False
    if joined in (keys[1:-1], joined.upper()):
        return not any(f"|{text}|" in keys for text in _PLACEHOLDERS | _DASHES)  # all in one case
    distinct = set(parts := keys[1:-1].split("|"))
    return len(distinct) == len(parts) == len(levels) and not distinct & (_PLACEHOLDERS | _DASHES)


def describe_pair(first: Any, second: Any) -> str:
    """Two levels with the same normalized text, and how they differ."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return f"{first!r} and {second!r}, which differ only in type"
    # Different Unicode forms look the same unless they are escaped.
    is_homograph = unicodedata.normalize("NFKC", first) == unicodedata.normalize("NFKC", second)
    pair = f"{first!a} and {second!a}" if is_homograph else f"{first!r} and {second!r}"
    return f"{pair}, which differ only in case, whitespace, Unicode form or a final period"
