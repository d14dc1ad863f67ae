"""What the name of a column says about its cells: their unit, or what they measure."""

import re
import unicodedata
from typing import NamedTuple

from latency_tables.base.units import MS_PER_UNIT, USUAL_UNITS
from latency_tables.errors import InputError, listing

_TIME_WORDS = {"latency", "lat", "time", "runtime", "duration", "elapsed", "delay", "t"}
_COUNTED_THINGS = {"img", "imgs", "images", "frames", "samples", "it", "inferences", "tokens"}
_NOT_TIMES = {
    *("fps", "ips", "qps", "throughput", "hz", "khz", "mhz", "ghz"),
    *("cycles", "kcycles", "mcycles", "clocks", "ticks"),
    *("flops", "mflops", "gflops", "macs", "mmacs", "gmacs", "params", "parameters"),
    *("mj", "uj", "joules", "mw", "watts", "bytes", "kb", "mb", "%", "percent"),
    *("minutes", "hours"),
}
_LOWER_IS_BETTER = {"error", "errors", "err", "loss", "mse", "rmse", "mae", "perplexity", "wer"}
_NEGATED = re.compile(r"\bneg|_neg|minus|^(1|100)? ?-")
# Names are in lower case by now, so the words of `latencyMs` have run together.
_RUN_TOGETHER = re.compile(r"(latency|time(?!s\b)|duration|mean(?!s\b)|median|avg)(\w+)")
_STATISTIC = re.compile(r"mean|median|avg|average|min|max|p\d+")
# Brackets are where a unit goes. `(min)` may be minutes or a minimum, and a lone word that is not
# English may be a unit that latlab does not know.
_POSSIBLE_UNIT = re.compile(r"mins?|h|hrs?|seg|[^\W\d_]*[^\W\x00-\x7f][^\W\d_]*")
_TRANSLATED_UNITS = {
    "s": ("sek", "sekunden", "segundos", "secondes", "secondi", "сек", "秒", "초"),
    "ms": ("millisekunden", "milisegundos", "millisecondes", "мс", "毫秒", "ミリ秒"),
    "us": ("mikrosekunden", "microsegundos", "microsecondes", "мкс", "微秒", "マイクロ秒"),
    "ns": ("nanosekunden", "nanosegundos", "nanosecondes", "纳秒", "ナノ秒"),
}
_UNIT_OF_TRANSLATION = {word: unit for unit, words in _TRANSLATED_UNITS.items() for word in words}
_BRACKETED = re.compile(r"[(\[{]([^()\[\]{}]*)[)\]}]")

_PICTURE = r"(image|img|im|input|in|crop|picture|frame)"
_RESOLUTION_WORD = (
    r"(res|resol|r[eé]solution|px|pixels"
    r"|aufl(ö|oe)sung|resoluci[oó]n|resolução|risoluzione|разрешение|分辨率|解像度|해상도)"
)
_SIZE_WORD = r"(size|sz|shape|side|dims?|height|h ?[x×]? ?w|w ?[x×] ?h)"
_RESOLUTION_NAME = re.compile(
    rf"(r|{_PICTURE}? ?{_RESOLUTION_WORD}|{_PICTURE} ?(size|sz))( (in )?(px|pixels))?"
)
_POSSIBLE_RESOLUTION_NAME = re.compile(
    rf"(.* )?({_RESOLUTION_WORD}|{_PICTURE} ?({_SIZE_WORD}|width|h|w))( .*)?"
    rf"|((train|test|eval|val) )?({_SIZE_WORD}|{_PICTURE}|h)|.*\w(resolution|imagesize) ?.*|.* r"
)


class _Mention(NamedTuple):
    """A word in a column's name that spells a unit of time."""

    unit: str
    is_certain: bool
    """False where the word may mean something else, as the `s` of `galaxy_s` does."""


def column_unit(column: str, given: str | None) -> str | None:
    """Returns the unit of time of a column's bare numbers, or None if nothing states one.

    `given` is the unit that the user has asked for. It settles a doubtful name, and it must not
    contradict a clear one. A name that states a quantity other than time is refused.
    """
    if given is not None and given.lower() not in MS_PER_UNIT:
        raise InputError(f"unknown unit {given!r}; there are {listing(USUAL_UNITS)}")
    given = given and given.lower()
    # Full-width brackets and signs such as `㎲` become their plain forms.
    column = unicodedata.normalize("NFKC", column)
    mentions = _mentions_of_time(column)
    stated = {MS_PER_UNIT[unit]: unit for unit, is_certain in mentions if is_certain}
    if len(stated) > 1:
        raise InputError(f"the column {column!r} names several units: {listing(stated.values())}")
    if stated:
        (unit,) = stated.values()
        if given and MS_PER_UNIT[given] not in stated:
            raise InputError(f"the column {column!r} is in {unit}, but --unit is {given}")
        return unit
    others = _NOT_TIMES.intersection(_words(column))
    if others:
        raise InputError(
            f"the column {column!r} holds {min(others)}, and a latency is a time in "
            f"{listing(USUAL_UNITS)}; choose another column, or convert and rename this one"
        )
    doubtful = [mention.unit for mention in mentions]
    doubtful += filter(_POSSIBLE_UNIT.fullmatch, _BRACKETED.findall(column))
    if doubtful and not given:
        raise InputError(
            f"the column {column!r} may be in {doubtful[0]}; give its unit with --unit"
        )
    return given


def names_error(column: str) -> bool:
    """Says whether the name is that of a score which is better when lower, such as `top1 error`."""
    return bool(_LOWER_IS_BETTER.intersection(_words(column))) and not _NEGATED.search(column)


def names_resolution(column: str) -> bool:
    """Says whether the name is a usual one for an arch's resolution, such as `Image Size`."""
    return bool(_RESOLUTION_NAME.fullmatch(_plain_name(column)))


def may_name_resolution(column: str) -> bool:
    """Says whether the name could mean a resolution or something else, such as `size`."""
    return bool(_POSSIBLE_RESOLUTION_NAME.fullmatch(_plain_name(column)))


def _plain_name(column: str) -> str:
    """Returns the name without punctuation, and without the mark of a repeated column."""
    return " ".join(re.findall(r"[^\W_]+", column.removesuffix(" #2")))


def _words(text: str) -> list[str]:
    """Splits a name into words, with units of time in English.

    `%` and `/` count as words, and `Bob's` is one and not two.
    """
    words: list[str] = []
    for word in re.findall(r"[^\W_]+(?:['’]s)?|[%/]", text):
        joined = _RUN_TOGETHER.search(word)
        if joined and (joined[2] in MS_PER_UNIT or joined[2] in _NOT_TIMES):
            words += joined.groups()
        else:
            words.append(_UNIT_OF_TRANSLATION.get(word, word))
    return words


def _mentions_of_time(column: str) -> list[_Mention]:
    """Finds the units of time in a column's name. A rate, such as `img/s`, is refused."""
    words = _words(column)
    bracketed = {word for inside in _BRACKETED.findall(column) for word in _words(inside)}
    mentions = []
    for position, word in enumerate(words):
        if word not in MS_PER_UNIT:
            continue
        before, after = words[:position], words[position + 1 :]
        if _ends_in_a_rate(before):
            raise InputError(f"the column {column!r} holds a rate, and a latency is a time")
        if word in bracketed:
            # A number before the unit may scale it, as in `(1e-3 s)`.
            is_certain = not re.search(rf"\d\s+{word}\b", column)
        elif word in ("s", "us", "ns"):
            ends_name = not after or after[0] in ("/", "per") or _STATISTIC.fullmatch(after[0])
            follows_time = not before or _TIME_WORDS.intersection(before[-2:])
            is_certain = bool(ends_name and (word != "s" or follows_time))
        else:
            is_certain = True
        mentions.append(_Mention(word, is_certain))
    return mentions


def _ends_in_a_rate(words: list[str]) -> bool:
    """Says whether a unit after these words divides a count. In `time/ms` it is just the unit."""
    if words[-1:] not in (["/"], ["per"]):
        return False
    counts = len(words) > 1 and (words[-2] in _COUNTED_THINGS or words[-2] == "1")
    return words[-1] == "per" or counts or not _TIME_WORDS.intersection(words)
