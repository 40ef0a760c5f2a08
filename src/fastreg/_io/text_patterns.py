"""Recognition of numbers, dates and times that are stored as text."""

import re
from collections import Counter
from collections.abc import Sequence

from fastreg._io.text_levels import normalize_text

_CURRENCY = r"(?:[a-z]{0,2}\$|[€£¥₹₩₽₺₪]|usd|eur|gbp|chf|jpy|cad|aud|cny|inr|kr\.?|rs\.?)"
_NUMBER = rf"[-+−(<>≤≥~]? ?{_CURRENCY}? ?[-+−]?[.,]?\d[\d.,'’ ]*?(?:e[-+]?\d+)?"
_UNIT = (
    r"[kmμ]?g|lbs?|oz|t|[kcmμ]?m[23]?|mi|ft|in|yd|sqft|m?l|ms|sec|min|h|hrs?|yrs?|k|bn|°[cf]?"
    r"|k?wh?|[kmgt]b|[kmg]?hz|mph|km/h|cc|hp|%|s|[km]?v|m?ah|pcs?|pk|ea|px|ppm|rpm|k?cal|psi"
)
_KNOWN_QUANTITY = re.compile(rf"{_NUMBER} ?(?:{_UNIT}|{_CURRENCY})?[-)]?")
_COMPOUND_QUANTITY = re.compile(rf"(?:\d[\d.]* ?(?:{_UNIT}|d|st|[′'’\"”]+) ?){{2,4}}")  # "1h 30m"
_QUANTITY = re.compile(rf"{_NUMBER}(?P<suffix> [^\W\d]+(?:[ /][^\W\d]+)?\.?|[^\W\d]{{2,}})")
_ORDINAL_SUFFIXES = ("st", "nd", "rd", "th")
# Open-ended bands, network generations and decades: categories, unless other numbers occur.
_NUMERIC_CATEGORY = re.compile(r"\s*(?:[<>≤≥].*|\d(?:\.\d)?G|\d+0['’]?s)\s*")
_SEASON = re.compile(r"\s*\d\d(\d\d)[-/](\d\d)\s*")
_MIN_UNSPACED_COUNT = 10  # "2WD" and "4WD" are categories

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_TIME_ZONE = r" ?(?:z|(?:utc|[a-z]{1,3}t)(?:[-+][\d:]+)?|\+[\d:]+)"
_DATE_FORMATS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    r"\d\d?[-/]\d\d?[-/]\d\d",
    r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])",
    r"\d\d?/(?:19|20)\d\d",
    r"\d{4}年\d\d?月\d\d?日",
    r"\d\d?\.?[- ][^\W\d]{3,}\.?[- ]\d{4}",  # a month in any language
    rf"{_DAY}[-/. ]?{_MONTH}(?:[-/, ]*\d{{2,4}})?",
    rf"{_MONTH}[-/ ](?:{_DAY}[-/, ]+)?(?:{_DAY}|\d{{4}})",
    rf"\d{{4}}[-/ ]{_MONTH}(?:[-/ ]\d\d?)?",
)
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?:{'|'.join(_DATE_FORMATS)})"
    rf"(?:(?:,? |t|:| at )\d.*)?|{_TIME}(?:{_TIME_ZONE})?"
)
_MAX_LENGTH = 64  # bounds the patterns' backtracking


def find_dates(texts: Sequence[str]) -> list[str]:
    """The texts that are dates or times of day, such as "02-Jan-2020"."""
    dates = [text for text in texts if _match_text(_DATE, text)]
    return [] if all(map(_is_season, dates)) else dates


def _is_season(text: str) -> bool:
    """Whether ``text`` names two consecutive years, as "2009-10" does."""
    match = _SEASON.fullmatch(text)
    return match is not None and int(match[2]) == int(match[1]) + 1


def find_numbers(texts: Sequence[str]) -> list[str]:
    """The texts that are numbers, in any notation, with or without a unit.

    An unknown word is a unit if several numbers share it, as in "2 crates" and "5 crates".
    """
    suffixes = {text: match["suffix"] for text in texts if (match := _match_text(_QUANTITY, text))}
    units = {
        suffix
        for suffix, count in Counter(suffixes.values()).items()
        if count >= (2 if suffix[0] == " " else _MIN_UNSPACED_COUNT)
        and suffix not in _ORDINAL_SUFFIXES
    }
    numbers = [
        text
        for text in texts
        if suffixes.get(text) in units
        or _match_text(_KNOWN_QUANTITY, text)
        or _match_text(_COMPOUND_QUANTITY, text)
    ]
    return [] if all(map(_NUMERIC_CATEGORY.fullmatch, numbers)) else numbers


def _match_text(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    text = normalize_text(text)
    return pattern.fullmatch(text) if len(text) <= _MAX_LENGTH else None
