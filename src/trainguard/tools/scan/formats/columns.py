"""Decides which column of a manifest holds the audio, which the text, and so on."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ....incidents.record import UsageError
from ....incidents.text import some
from .dialects import USUAL, Dialect, dialect_of

_ROLES = ("audio", "text", "id", "duration", "start", "end")
# What --columns says: a name or a number for some roles, or "" for one that is not to be read.
Chosen = Mapping[str, str]


def parse_columns(option: str | None) -> Chosen:
    chosen = {}
    for part in option.split(",") if option else ():
        role, equals, name = part.partition("=")
        if not equals or plain(role) not in _ROLES:
            raise UsageError(
                f"--columns has {part!r}. Write it as audio=NAME,text=NAME,id=NAME. "
                f"The roles are {', '.join(_ROLES)}."
            )
        chosen[plain(role)] = name.strip()
    return chosen


def plain(name: str) -> str:
    """A name without what people and spreadsheets vary: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def roles_among(names: Sequence[str], chosen: Chosen) -> set[str]:
    """The roles that some name could have. A row that has several is a header."""
    plains = set(map(plain, names)) - {""}
    own = dialect_of(plains).names
    # A column's number is no name, although a row may hold that number.
    chosen = {role: name for role, name in chosen.items() if not name.isdecimal()}
    return {
        role
        for role, usual in USUAL.items()
        if not plains.isdisjoint((*usual, *own.get(role, ()), plain(chosen.get(role, ""))))
    }


def assign(
    path: Path, names: Sequence[str], dialect: Dialect, chosen: Chosen, in_order: bool
) -> dict[str, int]:
    """For each role that the manifest has, its place among `names`.

    If the names are `in_order`, as a header's are, the user may give a column by its number.
    """
    plains = [plain(name) for name in names]
    listed = f"Its columns are {some((f'{name!r:.60}' for name in names if name.strip()), 40)}."

    def called(*wanted: str) -> list[int]:
        return [place for place, name in enumerate(plains) if name in wanted]

    places: dict[str, int] = {}
    for role in dict.fromkeys((*chosen, *USUAL, *dialect.names)):
        own, name = dialect.names.get(role), chosen.get(role)
        if name == "" or (name is None and own == ()):
            continue
        if name is None:
            found = next(filter(None, map(called, own or ())), called(*USUAL.get(role, ())))
            found = [place for place in found if place not in places.values()]
        else:
            found = [at for at, each in enumerate(names) if each == name] or called(plain(name))
            if not found and in_order and name.isdecimal() and 0 < int(name) <= len(names):
                found = [int(name) - 1]
            if not found:
                raise UsageError(f"--columns {role}={name}: {path} has no such column. {listed}")
        if len(found) > 1:
            either = " or ".join(
                f"{names[at]!r}" + f" (column {at + 1})" * in_order for at in found
            )
            raise UsageError(
                f"In {path}, the {role} could be {either}. {listed} "
                f"Choose with --columns {role}=NAME{', or its number' * in_order}."
            )
        if found:
            places[role] = found[0]
    if "audio" not in places:
        raise UsageError(
            f"{path} has no column that is known to name the audio. {listed} "
            "Name it with --columns audio=NAME,text=NAME,id=NAME."
        )
    has_others = any(name and at not in places.values() for at, name in enumerate(plains))
    if has_others and "text" not in chosen and not {"text", "text_file"} & places.keys():
        raise UsageError(
            f"{path} has no column that is known to hold the transcript. {listed} "
            "Name it with --columns text=NAME, or give --columns text= if there is none."
        )
    return places
