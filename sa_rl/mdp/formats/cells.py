"""Parse the text of one CSV cell as a number, a boolean or a label."""

import re
import unicodedata

_SPACES = r" '’\u00a0\u202f\u2009"
_FLAGS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(
    ("false", "f", "no", "n"), False
)
_MISSING = {"", "nan", "n/a", "#n/a", "null", "#ref!", "#value!", "#div/0!", "#name?"}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?"
        r"(e[+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_NUMBER_TRANSLATIONS = {
    mark: str.maketrans({mark: ".", **dict.fromkeys(f"{other} '’\u00a0\u202f\u2009")})
    for mark, other in (".,", ",.")
}


def parse_number(text: str, mark: str) -> float | None:
    """Return the value of `text` with the decimal mark `mark`, or None if it is not a number.

    Thousands separators, percentages and fractions such as 1/3 are accepted.
    """
    text = text.strip().lower().replace("−", "-")
    if _NUMBER_PATTERNS[mark].fullmatch(text):
        return float(text.translate(_NUMBER_TRANSLATIONS[mark]))
    if text.endswith("%") and (percent := parse_number(text[:-1], mark)) is not None:
        return percent / 100
    if text.count("/") == 1:
        numerator, denominator = (parse_number(part, mark) for part in text.split("/"))
        return numerator / denominator if numerator is not None and denominator else None
    return None


def infer_decimal_mark(text: str) -> str | None:
    """Return the unique decimal mark with which `text` is a number, or None."""
    if "." not in text and "," not in text:
        return None
    marks = [mark for mark in ".," if parse_number(text, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def parse_flag(text: str) -> bool | None:
    """Return the boolean value of `text`, or None if it has none."""
    text = text.strip().lower()
    if re.fullmatch(r"[01]([.,]0*(e\+0+)?)?", text):
        return text[0] == "1"
    return _FLAGS.get(text)


def parse_label(text: str) -> str | None:
    """Return the label in `text`, or None if it is missing. This inverts `escape_formula`."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    if text.lower() in _MISSING:
        return None
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def normalize_label(name: str) -> str:
    """Return `name` without case, character width, invisible characters and a final period."""
    if len(name) == 1:  # "a" and "A" are often meant to differ.
        return name
    if not (name.isascii() and name.isprintable()):
        name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return name.casefold().removesuffix(".")


def escape_formula(name: str) -> str:
    """Return `name`, escaped if a spreadsheet would evaluate it as a formula."""
    return f"'{name}" if _FORMULA.match(name) and parse_number(name, ".") is None else name
