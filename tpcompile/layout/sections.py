"""A dimension that is made of sections, each of which the ranks share out in whole units.

A fused QKV weight with 2 KV heads of 16 rows, each with 2 query heads, has the sections `2x32+2x16+2x16`.
Of 2 ranks, the first holds rows 0:32, 64:80 and 96:112, which are all that its heads need.
"""

import re
from typing import NamedTuple, TypeAlias

from . import ranges as sets
from .ranges import Ranges


class Section(NamedTuple):
    units: int
    size: int  # of a unit


Sections: TypeAlias = tuple[Section, ...]


def length_of(sections: Sections) -> int:
    return sum(units * size for units, size in sections)


def share_of(sections: Sections, ranks: int, index: int) -> Ranges:
    """The indices of the rank at `index`. Ranks differ by at most one unit of a section."""
    start, owned = 0, []
    for units, size in sections:
        first, stop = (-(-place * units // ranks) for place in (index, index + 1))
        owned.append((start + first * size, start + stop * size))
        start += units * size
    return sets.union(owned)


def are_chunks(sections: Sections, ranks: int) -> bool:
    """Whether every rank holds what `torch.chunk` would give it."""
    length = length_of(sections)
    return all(share_of(sections, ranks, i) == sets.chunk(length, ranks, i) for i in range(ranks))


def sections_text(sections: Sections) -> str:
    return "+".join(f"{units}x{size}" for units, size in sections)


def parse_sections(text: str) -> Sections | None:
    """The inverse of `sections_text`, or None for any other text."""
    parts = [re.fullmatch(r"\s*([1-9][0-9]{0,11})x([1-9][0-9]{0,11})\s*", part) for part in text.split("+")]
    sections = tuple(Section(int(part[1]), int(part[2])) for part in parts if part)
    return sections if len(sections) == len(parts) else None
