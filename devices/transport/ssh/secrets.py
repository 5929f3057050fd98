"""Supplies passwords and passphrases from the environment or a prompt. They are cached only in process memory."""

import os
import threading
from collections import Counter
from collections.abc import Iterator

from devices.prompts import Prompts

MAX_PROMPT_ATTEMPTS = 3  # as in ssh
TERMINAL_LOCK = threading.RLock()  # devices connect concurrently, but only one prompt may be active

_cached_secrets: dict[str, str] = {}
_failure_counts: Counter[str] = Counter()


def iterate_secrets(prompt: str, variable_name: str | None, prompts: Prompts) -> Iterator[str]:
    """Yield the value of the environment variable `variable_name`, then the user's responses to `prompt`.

    Advancing the iterator marks the previous secret as wrong. An empty response ends the iteration.
    """
    if variable_name and os.environ.get(variable_name):
        yield os.environ[variable_name]
    while prompts.secret:
        with TERMINAL_LOCK:
            if prompt not in _cached_secrets and _failure_counts[prompt] < MAX_PROMPT_ATTEMPTS:
                _cached_secrets[prompt] = prompts.secret(f"{prompt} (try again)" if _failure_counts[prompt] else prompt)
            secret = _cached_secrets.get(prompt)
        if not secret:
            return
        yield secret
        with TERMINAL_LOCK:
            if _cached_secrets.get(prompt) == secret:
                del _cached_secrets[prompt]
                _failure_counts[prompt] += 1
