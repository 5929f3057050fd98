"""Suggestions for misspelled names."""

import difflib
from collections.abc import Iterable


def find_closest_match(name: str, valid_names: Iterable[str]) -> str:
    """Return the element of `valid_names` most similar to `name`, ignoring case. There is no similarity threshold."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    return names_by_lowercase[difflib.get_close_matches(name.lower()[:200], names_by_lowercase, n=1, cutoff=0)[0]]
