"""The units of time that users' files and programs may give."""

_SPELLINGS = {
    1e3: ("s", "sec", "secs", "second", "seconds"),
    1.0: ("ms", "msec", "msecs", "millis", "millisec", "millisecond", "milliseconds"),
    1e-3: ("us", "usec", "usecs", "micros", "microsec", "microsecond", "microseconds"),
    1e-6: ("ns", "nsec", "nsecs", "nanos", "nanosec", "nanosecond", "nanoseconds"),
}
# The two letters look alike, and a change of case turns the first into the second.
_MICRO_PREFIXES = ("\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}")

MS_PER_UNIT = {
    **{spelling: ms for ms, spellings in _SPELLINGS.items() for spelling in spellings},
    **{micro + rest: 1e-3 for micro in _MICRO_PREFIXES for rest in ("s", "sec", "secs")},
}
"""The milliseconds in each unit, by every lower-case spelling of the unit."""

USUAL_UNITS = ("s", "ms", "us", "ns")
"""The spellings that messages offer."""
