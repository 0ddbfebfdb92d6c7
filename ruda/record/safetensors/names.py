"""Renaming a file's tensors: by regular expressions, by a function, or by a table for both ways."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from ruda.record.errors import RecorderError, brief, warn

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None]
NewNames: TypeAlias = dict[str, str]  # by the old name. One that is left out has no entry


def check_rename(rename: Rename) -> None:
    if callable(rename):
        return
    if not isinstance(rename, Mapping):
        raise TypeError(
            f"rename must map patterns to replacements, or be a function, not {rename!r}"
        )
    try:
        for pattern, replacement in rename.items():
            _substitute(pattern, replacement, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"rename has an invalid rule ({error}): {rename!r}") from None


def renamed(rename: Rename, names: list[str]) -> NewNames:
    """The result of `SafetensorsRecorder`'s `rename`."""
    results = _by_rules(rename, names) if isinstance(rename, Mapping) else map(rename, names)
    sources: dict[str, str] = {}
    for old, new in zip(names, results):
        if new is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"rename returned {new!r} for {old!r}; return a name, or None")
        if sources.setdefault(new, old) != old:
            raise RecorderError(
                f"rename turns both {brief(sources[new])} and {brief(old)} into {brief(new)}; "
                "make its patterns narrower"
            )
    if names and not sources:
        raise RecorderError("rename returned None for every name, which leaves all tensors out")
    return {old: new for new, old in sources.items()}


def _by_rules(rules: Mapping[str, str], names: list[str]) -> list[str]:
    for pattern, replacement in rules.items():
        results = [_substitute(pattern, replacement, name) for name in names]
        if not any(count for _, count in results):
            warn(
                f"rename: the rule {pattern!r} matches none of the names {brief(names)}; "
                "correct or remove it. A match must start and end at a dot or at an end of "
                "the name, and sees the names as the earlier rules left them"
            )
        names = [name for name, _ in results]
    return names


def _substitute(pattern: str, replacement: str, name: str) -> tuple[str, int]:
    """The name after one rule, and the number of matches."""
    # Whole components only, so that a rule for "gamma" spares "gamma_scale".
    bounded = rf"(?:(?<![^.])|(?=\.))(?:{pattern})(?:(?![^.])|(?<=\.))"
    result, count = re.subn(bounded, replacement, name)
    if count:
        return result, count
    # The empty match at an end comes second, or "(.*)" would match each name twice.
    return re.subn(rf"(?:^|\Z)(?:{pattern})(?:^|\Z)", replacement, name, count=1)


class _Entry(NamedTuple):
    """One line of a table, in one direction."""

    start: str
    new_start: str | None
    pattern: re.Pattern[str]

    @staticmethod
    def of(start: str, new_start: str | None) -> "_Entry":
        pattern = "([^.]+)".join(map(re.escape, start.split("*")))
        return _Entry(start, new_start, re.compile(rf"{pattern}(?:\.|\Z)" if start else ""))

    @property
    def precedence(self) -> tuple[int, int]:
        """Its dots, and then its characters besides wildcards."""
        return self.start.count("."), len(self.start.replace("*", ""))

    def apply(self, name: str) -> str | None:
        match = self.pattern.match(name)
        if self.new_start is None or match is None:
            return None
        parts = zip(self.new_start.split("*"), [*match.groups(), ""])
        start = "".join(text + wildcard for text, wildcard in parts)
        return ".".join(filter(None, [start, name[match.end() :]]))


class NameTable:
    """`SafetensorsRecorder`'s `name_table`: the starts of a file's names, and the module's."""

    def __init__(self, table: Mapping[str, str | None]) -> None:
        _check_table(table)
        self._loading = [_Entry.of(theirs, ours) for theirs, ours in table.items()]
        self._saving = [_Entry.of(y, x) for x, y in table.items() if y is not None]

    def for_module(self, names: list[str]) -> NewNames:
        """The module's names for those of a file."""
        return _both_ways(names, self._loading, self._saving)

    def for_file(self, names: list[str]) -> NewNames:
        """The file's names for those of a module."""
        # A load reports a name that has no place. After a save, only another program would.
        unused = [x.start for x in self._saving if not any(map(x.pattern.match, names))]
        unlisted = [name for name in names if not _entries_for(name, self._saving)]
        if unused and unlisted:
            warn(
                f"name_table: {brief(unlisted)} are saved under the module's names, and the "
                f"entries for {brief(unused)} match nothing; correct those, or remove them"
            )
        return _both_ways(names, self._saving, self._loading)


def _check_table(table: Mapping[str, str | None]) -> None:
    if not isinstance(table, Mapping) or not all(
        isinstance(theirs, str) and isinstance(ours, str | None) for theirs, ours in table.items()
    ):
        raise TypeError(
            f"name_table must map a file's names to a module's or to None, not {table!r}"
        )
    sources: dict[str, str] = {}
    for theirs, ours in table.items():
        for start in filter(None, [theirs, ours]):
            if any(not part or part.count("*") > 1 for part in start.split(".")):
                raise ValueError(
                    f"name_table: {start!r} must be the start of a name, such as 'layers.*.mlp', "
                    "with no dot at its ends and at most one * between two dots"
                )
        if ours is None:
            continue
        if theirs.count("*") != ours.count("*"):
            raise ValueError(f"name_table: {theirs!r} and {ours!r} must have the same number of *")
        if sources.setdefault(ours, theirs) != theirs:
            raise ValueError(
                f"name_table: both {sources[ours]!r} and {theirs!r} stand for {ours!r}, so a save "
                "could not choose; for a weight that the file has twice, map one of them to None"
            )


def _both_ways(names: list[str], forth: list[_Entry], back: list[_Entry]) -> NewNames:
    """The new names, each of which must lead back to its old one. So no two are equal."""
    result = {}
    for name in names:
        if (new := _translate(name, forth)) is not None:
            if (returned := _translate(new, back)) != name:
                outcome = "leaves that out" if returned is None else f"gives {brief(returned)}"
                raise RecorderError(
                    f"name_table turns {brief(name)} into {brief(new)}, but in the other "
                    f"direction it {outcome}; add an entry that gives {brief(name)} a name of its "
                    "own, or leave it out of a load with None"
                )
            result[name] = new
    return result


def _translate(name: str, entries: list[_Entry]) -> str | None:
    found = _entries_for(name, entries)
    if len({entry.apply(name) for entry in found}) > 1:
        raise RecorderError(
            f"name_table: {brief(name)} fits {' and '.join(repr(x.start) for x in found)} equally "
            "well; add a longer entry for it"
        )
    return found[0].apply(name) if found else name


def _entries_for(name: str, entries: list[_Entry]) -> list[_Entry]:
    """Those that fit the name best."""
    found = [entry for entry in entries if entry.pattern.match(name)]
    best = max((entry.precedence for entry in found), default=None)
    return [entry for entry in found if entry.precedence == best]
