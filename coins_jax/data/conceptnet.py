"""ConceptNet's English triples, from its dump or from a table of three columns."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import Row, named_rows
from coins_jax.core.progress import progress
from coins_jax.core.text.sentences import clean

# Each relation as the words between its head and its tail.
PHRASES = {
    "Antonym": "is the opposite of",
    "AtLocation": "is at the location",
    "CapableOf": "is capable of",
    "Causes": "causes",
    "CausesDesire": "causes a desire to",
    "CreatedBy": "is created by",
    "DefinedAs": "is defined as",
    "DerivedFrom": "is derived from",
    "DesireOf": "is a desire of",
    "Desires": "desires",
    "DistinctFrom": "is distinct from",
    "Entails": "entails",
    "EtymologicallyDerivedFrom": "is etymologically derived from",
    "EtymologicallyRelatedTo": "is etymologically related to",
    "FormOf": "is a form of",
    "HasA": "has",
    "HasContext": "has the context",
    "HasFirstSubevent": "has the first subevent",
    "HasLastSubevent": "has the last subevent",
    "HasPainCharacter": "has the pain character",
    "HasPainIntensity": "has the pain intensity",
    "HasPrerequisite": "has the prerequisite",
    "HasProperty": "has the property",
    "HasSubevent": "has the subevent",
    "InheritsFrom": "inherits from",
    "InstanceOf": "is an instance of",
    "IsA": "is a",
    "LocatedNear": "is located near",
    "LocationOfAction": "is the location of the action",
    "MadeOf": "is made of",
    "MannerOf": "is a manner of",
    "MotivatedByGoal": "is motivated by the goal",
    "NotCapableOf": "is not capable of",
    "NotDesires": "does not desire",
    "NotHasA": "does not have",
    "NotHasProperty": "does not have the property",
    "NotIsA": "is not a",
    "NotMadeOf": "is not made of",
    "NotUsedFor": "is not used for",
    "PartOf": "is part of",
    "ReceivesAction": "receives the action",
    "RelatedTo": "is related to",
    "SimilarTo": "is similar to",
    "SymbolOf": "is a symbol of",
    "Synonym": "is a synonym of",
    "UsedFor": "is used for",
}
_SPELLINGS = {name.lower(): name for name in PHRASES}
_LAYOUTS = "give ConceptNet's dump, or rows of relation, head, tail or of head, relation, tail"
# The column of the relation, the head and the tail.
_DUMP = 1, 2, 3
_NAMES = "relation", "head", "tail"
_ORDERS = _DUMP, (0, 1, 2), (1, 0, 2)


class Triple(NamedTuple):
    """Concepts are in lower case, with spaces."""

    head: str
    relation: str
    tail: str
    # The Open Mind Common Sense sentence behind it, where the file gives one.
    source: str = ""

    @property
    def sentence(self) -> str:
        # Such as dbpedia/knownFor.
        name = re.sub("(?=[A-Z])", " ", self.relation.rpartition("/")[2]).lower().strip()
        text = f"{self.head} {PHRASES.get(self.relation, f'has the {name}')} {self.tail}."
        return text[0].upper() + text[1:]


def read_conceptnet(path: str) -> Iterator[Triple]:
    for file in reading.data_files(path):
        triples = _parse(file)
        if not (first := next(triples, None)):
            raise UserError(f"{file}: holds no English triples; {_LAYOUTS}")
        yield from progress(file.name, None, "triple", items=itertools.chain([first], triples))


def _relation(cell: str) -> str:
    name = cell.strip().removeprefix("/r/")
    return _SPELLINGS.get(name.lower(), name * cell.strip().startswith("/r/"))


def _fits(cells: Sequence[str], order: tuple[int, int, int]) -> bool:
    if len(cells) <= max(order) or (order == _DUMP) != cells[0].startswith("/a/"):
        return False
    # Only a weight may follow: anything else is part of a tail that was split.
    has_surplus = order != _DUMP and not re.fullmatch(r"[\d.,eE+-]*", "".join(cells[3:]))
    return bool(_relation(cells[order[0]])) and not has_surplus


def _parse(file: reading.Path) -> Iterator[Triple]:
    head, lines = reading.peek(reading.read_lines(file))
    if rows := named_rows(head, lines, lambda names: {*_NAMES} <= {*names}):
        return _from_rows(rows)
    return _from_lines(head, lines)


def _from_rows(rows: Iterable[Row]) -> Iterator[Triple]:
    for row in rows:
        cells = [row.text(name) for name in _NAMES]
        if not _relation(cells[0]):
            raise UserError(f"{row.where}: not a triple with a ConceptNet relation; {_LAYOUTS}")
        yield from _triple(row.where, cells, (0, 1, 2))


def _from_lines(head: Sequence[Line], lines: Iterable[Line]) -> Iterator[Triple]:
    fitting = {
        (mark, order): [line for line in head if _fits(tables.split_cells(line.text, mark), order)]
        for mark, order in itertools.product(tables.DELIMITERS + " ", _ORDERS)
    }
    (delimiter, order), found = max(fitting.items(), key=lambda layout: len(layout[1]))
    if not found:
        return
    for line in lines:
        # Nine in ten of the dump's lines end here.
        if line.text.startswith("/a/") and line.text.count("/c/en/") < 4:
            continue
        cells = tables.split_cells(line.text, delimiter)
        if _fits(cells, order):
            yield from _triple(line.where, cells, order)
        elif cells and not (line.number < found[0].number and _is_heading(cells, delimiter)):
            raise UserError(f"{line.where}: not a triple with a ConceptNet relation; {_LAYOUTS}")


def _is_heading(cells: Sequence[str], delimiter: str) -> bool:
    names_columns = any(name in ("rel", "relation") for name in tables.column_names(cells))
    return len(cells) < 3 or delimiter == " " or names_columns


def _triple(where: str, cells: Sequence[str], order: tuple[int, int, int]) -> Iterator[Triple]:
    relation, *ends = (cells[column].strip() for column in order)
    if any(
        end.startswith(("/c/", "http://", "https://")) and not end.startswith("/c/en/")
        for end in ends
    ):
        return
    names = (end.split("/")[3] if end.startswith("/c/en/") else end for end in ends)
    head, tail = (clean(name.replace("_", " ")).lower() for name in names)
    if not (head and tail):
        raise UserError(f"{where}: the head or the tail is empty; fill it in")
    source = ""
    if order == _DUMP and '"/d/conceptnet/4/en"' in (facts := "".join(cells[4:])):
        try:
            source = re.sub(r"^\*|\[\[|\]\]", "", json.loads(facts).get("surfaceText") or "")
        except ValueError as error:
            raise UserError(f"{where}: the last column is not JSON; fetch it again") from error
    yield Triple(head, _relation(relation), tail, clean(source))
