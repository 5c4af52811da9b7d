"""The layouts of files of causal pairs and running text: telling them apart and parsing each."""

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from coins_jax.core.errors import UserError
from coins_jax.core.io import atomic, prose, reading, tables
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import Row, mostly, named_rows
from coins_jax.core.text import rules
from coins_jax.core.text.sentences import ends_sentence
from erec_jax.data.questions import has_choices, parse_questions, require_answers, with_labels
from erec_jax.data.records import Pair, Task

_CAUSE, _EFFECT = ("cause", "reason", "antecedent"), ("effect", "result", "consequence", "outcome")
_TEXT = ("text", "story")
_GLUCOSE = tuple(f"{dimension}specificnl" for dimension in range(1, 11))
_ATOMIC_CAUSES = "xintent", "xneed"
_CAUSE_SET = re.compile(r'[^,\t"]+,\s*\[')
_TRIPLE = re.compile(r"(/r/)?(?P<relation>[A-Z][A-Za-z]+)\t[^\t]+\t[^\t]+(\t[\d.]+)?\s*$")
_ASSERTION = re.compile(r"/a/\[")
_CAUSES_ASSERTION = re.compile(r"[^\t]*\t/r/Causes\t/c/en/([^/\t]+)[^\t]*\t/c/en/([^/\t]+)")
# CausalBank's connectives. The first pattern that fits tells the mode.
_MODES = {
    "because_mode": re.compile(
        r"because( of)?|as( long as| a (result|consequence) of)?|since|(due|owing|thanks) to"
        r"|caused by|in response to|on account of|(result|stem|aris|deriv)\w* from"
    ),
    "therefore_mode": re.compile(
        r"therefore|thus|hence|thereby|so( that)?|accordingly|consequently|as a result"
        r"|(and )?for this reason|(if )?then|if|in order to|for the purpose of|caus(e[sd]?|ing)"
        r"|(lead\w*|led) to|result\w* in|induc\w+|(bring\w*|brought) (on|about)|g[ia]v\w+ rise to"
    ),
}


def draw_pairs(path: reading.Path, task: Task, chosen: Iterator[bool]) -> Iterator[Pair]:
    """Those that `chosen` marks. Of CausalBank it marks blocks, and the others are not parsed."""
    if _is_causalbank(reading.peek(reading.read_lines(path))[0]):
        blocks = itertools.compress(reading.read_blocks(path, 2**13), chosen)
        return _from_causalbank(itertools.chain.from_iterable(map(reading.lines_of, blocks)))
    return itertools.compress(parse_pairs(path, task), chosen)


def parse_pairs(path: reading.Path, task: Task) -> Iterator[Pair]:
    """The pairs of one file, as they are written there, each with its cause first."""
    head, lines = prose.open_text(reading.read_lines(path))
    if not head:
        return iter(())
    read_as = functools.partial(reading.read_as, head[0])
    if rows := named_rows(head, lines, _is_header):
        return _from_rows(with_labels(rows, path), task)
    if _ASSERTION.match(head[0].text):
        read_as("ConceptNet's dump")
        matches = (_CAUSES_ASSERTION.match(line.text) for line in lines)
        return (_phrases(*match.groups()) for match in matches if match)
    if mostly(bool(_CAUSE_SET.match(line.text)) for line in head):
        read_as("causes, each with a list of effects")
        return _from_cause_sets(lines)
    if _is_causalbank(head):
        read_as("CausalBank's connective and two sides")
        return _from_causalbank(lines)
    if mostly(bool(_TRIPLE.match(line.text)) for line in head):
        read_as("ConceptNet's triples")
        return _from_triples(lines)
    for delimiter in tables.DELIMITERS:
        cells = [row for line in head if (row := tables.split_cells(line.text, delimiter))]
        # Prose has commas too, but not after full stops.
        has_sentences = mostly(len(row) > 1 and ends_sentence(row[0]) for row in cells)
        if task == "sct" and has_sentences:
            read_as(f"rows of sentences between {delimiter!r}, each paired with the next")
            return _consecutive(row for _, row in tables.read_cells(lines, delimiter))
        is_prose = delimiter != "\t" and mostly(
            ends_sentence(prose.bare(line.text)) for line in head
        )
        has_two = mostly(len(row) == 2 and not row[0].strip().isdecimal() for row in cells)
        if has_two and (has_sentences or not is_prose):
            if _is_unknown_header(cells):
                raise UserError(
                    f"{head[0].where}: unknown header; name the columns cause and effect"
                )
            read_as(f"a cause and its effect between {delimiter!r}, with no header")
            return _from_two_columns(lines, delimiter)
    if task == "sct" and not mostly("\t" in line.text.strip() for line in head):
        return _consecutive(passage.parts for passage in prose.passages(lines, running=True))
    raise UserError(
        f"{head[0].where}: not a layout of pairs; name two columns cause and effect (running text "
        "needs task=sct, and CausalBank its folder because_mode or therefore_mode)"
    )


def _is_causalbank(head: Sequence[Line]) -> bool:
    return mostly(line.text.rstrip().count("\t") == 2 and bool(_mode(line)) for line in head)


def _is_header(names: Collection[str]) -> bool:
    has_sides = all(not {*names}.isdisjoint(side) for side in (_CAUSE, _EFFECT))
    has_texts = not {*names}.isdisjoint(("sentence1", *_TEXT, *_GLUCOSE))
    return has_sides or has_texts or has_choices(names) or atomic.is_header(names)


def _is_unknown_header(cells: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is labels, above rows of sentences or of phrases."""
    first, *others = cells
    if mostly(ends_sentence(row[0]) for row in others):
        return not any(map(ends_sentence, first))
    has_phrases = [any(" " in cell.strip() for cell in row) for row in cells]
    return bool(others) and not has_phrases[0] and all(has_phrases[1:])


def _from_rows(rows: Iterator[Row], task: Task) -> Iterator[Pair]:
    for row in rows:
        if has_choices(row.fields):
            questions = list(parse_questions([row, *rows], task))
            require_answers(questions)
            yield from (q.pair(q.choices[q.answer or 0]) for q in questions)
        elif atomic.is_header(row.fields):
            yield from _from_atomic(row)
        elif not row.fields.keys().isdisjoint(_GLUCOSE):
            yield from _from_glucose(row)
        elif not row.fields.keys().isdisjoint(_CAUSE + _EFFECT):
            yield _two_sides(row.where, [row.text(*_CAUSE), row.text(*_EFFECT)])
        elif task == "sct" and any(
            parts := row.numbered("sentence") or row.items(*_TEXT) or [row.text(*_TEXT)]
        ):
            yield from _consecutive([parts])
        else:
            raise UserError(
                f"{row.where}: no pair among {list(row.fields)!s:.80}; give cause and effect "
                "(running text needs task=sct)"
            )


def _from_atomic(row: Row) -> Iterator[Pair]:
    for event, column, tail in atomic.inferences(row):
        # How a person is seen is neither cause nor effect.
        if column != "xattr":
            yield Pair(tail, event) if column in _ATOMIC_CAUSES else Pair(event, tail)


def _from_glucose(row: Row) -> Iterator[Pair]:
    for rule in map(row.text, _GLUCOSE):
        if rule.lower() not in rules.NO_RULE:
            sides = rules.CONNECTIVE.split(rule)
            # One with no sides to tell apart is counted with those that have an empty side.
            yield Pair(*map(rules.plain, sides)) if len(sides) == 2 else Pair("", rule)


def _two_sides(where: str, cells: list[str]) -> Pair:
    if len(cells) != 2 or not all(map(str.strip, cells)):
        count = sum(bool(cell.strip()) for cell in cells)
        raise UserError(f"{where}: {count} filled cell(s); give a cause and then its effect")
    return Pair(*cells)


def _from_two_columns(lines: Iterable[Line], delimiter: str) -> Iterator[Pair]:
    for line, cells in tables.read_cells(lines, delimiter):
        yield _two_sides(line.where, tables.trimmed(cells))


def _phrases(cause: str, effect: str) -> Pair:
    return Pair(cause.replace("_", " "), effect.replace("_", " "))


def _from_cause_sets(lines: Iterable[Line]) -> Iterator[Pair]:
    for line in reading.filled(lines):
        cause, _, rest = line.text.partition(",")
        if (effects := Row(line, {"effects": rest}).items("effects")) is None:
            raise UserError(f'{line.where}: no list of effects; write cause,["effect", "effect"]')
        yield from (_phrases(cause, effect) for effect in effects)


def _from_triples(lines: Iterable[Line]) -> Iterator[Pair]:
    for line in reading.filled(lines):
        if not (triple := _TRIPLE.match(line.text)):
            raise UserError(f"{line.where}: not a triple; write relation TAB head TAB tail")
        if triple["relation"] == "Causes":
            yield _phrases(*line.text.split("\t")[1:3])


def _mode(line: Line) -> str | None:
    """CausalBank's mode, by the name of the file or its folder or else by the line's connective."""
    folder, name = os.path.split(os.path.abspath(line.path))
    for part, mode in itertools.product((name, os.path.basename(folder)), _MODES):
        if mode in part.lower():
            return mode
    connective = " ".join(re.findall("[a-z]+", line.text.partition("\t")[0].lower()))
    return next((mode for mode, pattern in _MODES.items() if pattern.fullmatch(connective)), None)


def _from_causalbank(lines: Iterable[Line]) -> Iterator[Pair]:
    modes: dict[str, str | None] = {}
    for line in reading.filled(lines):
        # As published it is not quoted, and a clause may open with a lone quotation mark.
        cells = (
            tables.split_cells(line.text, "\t") if line.text[0] == '"' else line.text.split("\t")
        )
        connective, sides = cells[0], cells[1:3]
        if connective not in modes:
            modes[connective] = _mode(line)
        if len(sides) != 2 or "".join(cells[3:]).strip():
            raise UserError(f"{line.where}: not three cells; write connective TAB left TAB right")
        if not modes[connective]:
            raise UserError(
                f"{line.where}: cannot tell which side of {connective!r:.40} is the cause; put the "
                "file in a folder named because_mode (effect first) or therefore_mode (cause first)"
            )
        yield Pair(*reversed(sides) if modes[connective] == "because_mode" else sides)


def _consecutive(texts: Iterable[Sequence[str]]) -> Iterator[Pair]:
    """Each sentence with the next, within texts that come in one or more parts."""
    for parts in texts:
        sentences = (sentence for part in parts for sentence in prose.sentences_of(part))
        yield from itertools.starmap(Pair, itertools.pairwise(sentences))
