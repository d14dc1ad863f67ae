"""Turns pydantic's report on a user's description into one sentence."""

from collections.abc import Iterable

from pydantic import ValidationError

from latency_tables.errors import listing

_MAX_INSPECTED_PROBLEMS = 10_000  # Listing them takes a kilobyte of memory for each.
_MAX_PLACE_PARTS = 4
_MAX_KEY_CHARS = 40


def first_problem(error: ValidationError, top_level_keys: Iterable[str] = ()) -> str:
    """Returns one problem with its place. An unknown key comes first, as it explains the rest."""
    if error.error_count() > _MAX_INSPECTED_PROBLEMS:
        return f"over {_MAX_INSPECTED_PROBLEMS:,} of its values have the wrong form"
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or problems)[0]
    place = " > ".join(
        str(part + 1) if isinstance(part, int) else part[:_MAX_KEY_CHARS]
        for part in problem["loc"][:_MAX_PLACE_PARTS]
    )
    if not unknown_keys:
        return f"{place}: {problem['msg']}"
    if len(problem["loc"]) > 1:
        return f"{place}: unknown key"
    return f"{place}: unknown key; there are {listing(top_level_keys)}"
