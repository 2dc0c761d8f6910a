"""Spells out the sums of money and the years in an English text, which espeak would read as plain numbers."""

import re

import inflect

WORDS = inflect.engine()
UNITS = {"$": ("dollar", "cent"), "€": ("euro", "cent"), "£": ("pound", "penny")}
MONEY = re.compile(
    r"([$€£]) ?(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:\.(\d{1,9}))?(?!\d)( (?:thousand|million|billion|trillion)\b)?",
    re.ASCII,
)
YEAR = re.compile(r"(?<![\w$€£#])(?<!\d[.,:])(1[1-9]|20)(\d\d)(s?)(?![\w%]|[.,:]\d)", re.ASCII)


def spell_out(text: str) -> str:
    return MONEY.sub(_money, YEAR.sub(_year, text))


def _money(found: re.Match[str]) -> str:
    sign, whole, fraction, scale = found.groups("")
    (unit, coin), whole = UNITS[sign], whole.replace(",", "")
    if scale or len(fraction) > 2:
        return f"{_number(f'{whole}.{fraction}'.rstrip('.'))}{scale} {unit}s"
    units, coins = int(whole), int(fraction.ljust(2, "0"))
    parts = [_counted(units, unit)] if units or not coins else []
    return " and ".join([*parts, _counted(coins, coin)] if coins else parts)


def _year(found: re.Match[str]) -> str:
    century, rest, is_decade = found.groups()
    if century == "20" and rest < "10":
        said = _number(century + rest)
    else:
        ending = "hundred" if rest == "00" else f"oh {_number(rest)}" if rest < "10" else _number(rest)
        said = f"{_number(century)} {ending}"
    return WORDS.plural_noun(said) if is_decade else said


def _counted(count: int, unit: str) -> str:
    return f"{_number(str(count))} {'pence' if unit == 'penny' and count != 1 else WORDS.plural_noun(unit, count)}"


def _number(digits: str) -> str:
    return str(WORDS.number_to_words(digits, andword="", comma=""))
