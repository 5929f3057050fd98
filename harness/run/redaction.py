"""Removes account names and local paths from the text that goes into a results file, which people share."""

import functools
import os
import re
from pathlib import Path

REDACTED_PATH = "<path>"
_PATH_CHARACTERS = r"[^\s'\"`,;:()]*"
_MODEL_FILE_NAME = re.compile(r"[/\\][^/\\]+\.(onnx|py|pt|pth|npy|ya?ml|json)$", re.IGNORECASE)
_ACCOUNTS = (re.compile(r"(?<= as )\S+(?=:)"), re.compile(r"[\w.+\\-]+(?=@[\w\[])"))


def redact_text(text: str) -> str:
    """Make paths inside the working directory relative, and hide other absolute paths and account names."""
    directory = Path.cwd()
    if directory != directory.parent:
        text = re.sub(rf"(?<![\w.]){re.escape(str(directory))}(?:[/\\]|(?![^\s'\"`,;:()]))", "./", text)
    text = _compile_path_pattern(str(Path.home())).sub(_redact_path, text)
    for pattern in _ACCOUNTS if "log in" in text or "@" in text else ():
        text = pattern.sub("<user>", text)
    return text


@functools.cache
def _compile_path_pattern(home: str) -> re.Pattern[str]:
    """A path must start at a real top-level directory, since ONNX node names also look like /layer1/Conv."""
    roots = "|".join(map(re.escape, sorted({"home", "Users", "root", "mnt", "media", "data", *os.listdir("/")})))
    home_prefix = f"{re.escape(home)}|" if len(home) > 1 else ""  # it may contain spaces
    return re.compile(rf"(?<![\w./])(?:{home_prefix}/(?:{roots})(?=/)|[A-Za-z]:[/\\]|~[\w.-]+/){_PATH_CHARACTERS}")


def _redact_path(match: re.Match[str]) -> str:
    file_name = _MODEL_FILE_NAME.search(match[0])
    return REDACTED_PATH + (file_name[0] if file_name else "")
