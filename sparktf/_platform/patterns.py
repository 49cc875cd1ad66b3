"""Any process: Hadoop's path patterns, such as `logs/2024-{01,02}/*/part-*`."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import re
from collections.abc import Iterator

from pyarrow import fs as pafs

from sparktf._platform import storage
from sparktf.errors import DataError

_SPECIAL = re.compile(r"[*?\[{\\]")
_INNERMOST_BRACES = re.compile(r"(?<!\\)\{((?:\\.|[^{}\\])*)\}")
_MOST_ALTERNATIVES = 10_000


def split(url: str) -> tuple[str, str]:
    """A path to take as it is, and the pattern below it. A path that exists is no pattern."""
    base = url
    while _SPECIAL.search(base) and "/" in base and not storage.exists(base):
        base = base.rpartition("/")[0]
    return base, url[len(base) + 1 :]


def expand(base: str, pattern: str) -> tuple[list[str], dict[str, pafs.FileInfo]]:
    """The files and folders that match, and all that was listed on the way, by relative path."""
    seen: dict[str, pafs.FileInfo] = {}
    listed: dict[str, dict[str, pafs.FileInfo]] = {}
    matches: set[str] = set()
    for alternative in _alternatives(pattern):
        level = [""]
        for part in filter(None, alternative.split("/")):
            folders = [name for name in level if not (name and seen[name].is_file)]
            level = []
            for folder in folders:
                prefix = f"{folder}/" if folder else ""
                if folder not in listed:
                    listed[folder] = storage.list_folder(storage.join(base, folder))
                    seen.update((prefix + name, found) for name, found in listed[folder].items())
                names = listed[folder]
                chosen = [part] if part in names else filter(_regex(part).match, names)
                level += [prefix + name for name in chosen]
        matches.update(level)
    return sorted(matches), seen


def _regex(part: str) -> re.Pattern[str]:
    part = re.sub(r"\\(.)|\[\^", lambda m: glob.escape(m[1]) if m[1] else "[!", part)
    return re.compile(fnmatch.translate(part))


def _alternatives(pattern: str) -> list[str]:
    def spelled_out() -> Iterator[str]:
        waiting = [pattern]
        while waiting:
            text = waiting.pop()
            if (braces := _INNERMOST_BRACES.search(text)) is None:
                yield text
            else:
                choices = re.split(r"(?<!\\),", braces[1])
                waiting += [text[: braces.start()] + c + text[braces.end() :] for c in choices]

    found = list(itertools.islice(spelled_out(), _MOST_ALTERNATIVES + 1))
    if len(found) > _MOST_ALTERNATIVES:
        raise DataError(
            f"The braces in {pattern!r} stand for more than {_MOST_ALTERNATIVES} paths. Use *."
        )
    return list(dict.fromkeys(found))
