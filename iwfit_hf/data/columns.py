"""Chooses the text and label columns of a table, and reads their cells."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..utils.messages import InputError, listing, say, suggestion
from .options import LABEL_NAMES, MAX_TEXT_CHARACTERS, TEXT_NAMES, ReadOptions, as_names, normalize_name
from .spelling import ERROR_CELL, MISSING, TICKED, UNTICKED, label_key
from .tables import SourceTable, as_text, text_array


def match_column(table: SourceTable, query: str) -> str | None:
    """Find a column by its name in any case and spacing, by its position counted from 1, or by a dotted path."""
    names = table.data.column_names
    if query in names:
        return query
    matches = [name for name in names if normalize_name(name) in (normalize_name(query), f"column{query}")]
    if matches:
        return matches[0] if len(matches) == 1 else None
    if query.isdecimal() and 1 <= int(query) <= len(names):
        return names[int(query) - 1]
    is_path = query.partition(".")[0] in names and table.column(query).null_count < len(table.data)
    return query if is_path else None


def resolve_column(table: SourceTable, query: str, flag: str) -> str:
    """Return the column that a flag names, or raise an error that lists the columns."""
    name = match_column(table, query)
    if name is None:
        hint = suggestion(query, table.data.column_names)
        raise InputError(f'{flag} "{query}" is not in {table.file}.{hint} {_describe_columns(table)}')
    return name


def fill_columns_from(table: SourceTable, options: ReadOptions, fallback: ReadOptions | None) -> ReadOptions:
    """Fill the columns that `options` does not set with those of `fallback`, if the table has them."""
    for role in ("text_column", "text_pair_column", "label_column"):
        names = as_names(getattr(fallback, role, None))
        if names and getattr(options, role) is None and all(match_column(table, name) for name in names):
            options = replace(options, **{role: getattr(fallback, role)})
    return options


def find_text_columns(table: SourceTable, options: ReadOptions) -> list[str]:
    """Return the named text columns. Without any, guess one by its name, or else by its long and varied texts."""
    flag = options.flag("text_column")
    if options.text_columns:
        return [resolve_column(table, name, flag) for name in options.text_columns]
    taken = [match_column(table, name) for name in options.label_columns + as_names(options.text_pair_column)]
    unused = [name for name in table.data.column_names if name not in taken]
    samples = {name: _sample(table, name) for name in unused}
    varied = [name for name, texts in samples.items() if len(set(texts)) > min(len(texts) / 2, 20)]
    lengths = {
        name: np.mean(list(map(len, samples[name])))
        for name in varied
        if _is_prose(samples[name]) and len(set(samples[name])) > len(samples[name]) / 2
    }
    longest = [name for name in lengths if 4 * lengths[name] > max(lengths.values())]
    candidates = _named(unused, {"text"}) or _named(varied, TEXT_NAMES) or longest or _named(unused, TEXT_NAMES)
    return _require_one(unused if len(unused) == 1 else candidates, table, "text", flag)


def find_label_columns(table: SourceTable, options: ReadOptions, taken: list[str]) -> list[str]:
    """Return the named label columns. Without any, guess by the name, or else by values that repeat."""
    flag = options.flag("label_column")
    names = [resolve_column(table, name, flag) for name in options.label_columns]
    for name in names:
        if name in taken:
            raise InputError(f'{flag} "{name}" is also read as the text or the weight. Choose another column.')
    if names:
        return names
    unused = [name for name in table.data.column_names if name not in taken]
    varied = [name for name in unused if not _is_constant(table, name)]
    candidates = _named(unused, {"label"}) or _named(varied, LABEL_NAMES)
    if not candidates:
        values = {name: list(map(label_key, _sample(table, name))) for name in varied}
        may_be_small = len(unused) == 1
        candidates = [name for name in varied if _repeats_like_labels(values[name], may_be_small)]
        ticks = [name for name in varied if set(values[name]) <= TICKED | UNTICKED]
        # Beside another column that could be the label, they may be mere properties, which some rows lack.
        if len(ticks) > 2 and (set(candidates) <= set(ticks) or _every_row_is_ticked(table, ticks)):
            return ticks
        candidates = candidates or _named(unused, LABEL_NAMES)
    if not candidates:
        raise InputError(
            f"{table.file} has no column for labels. Name it with {flag}. If a character separates them from the "
            f"texts, name it with {options.flag('separator')}. If they start each line, lie in another file, or are "
            f"the names of files or sheets, put them in a column beside the texts. {_describe_columns(table)}"
        )
    return _require_one(candidates, table, "label", flag)


def _is_constant(table: SourceTable, name: str) -> bool:
    """Return whether all rows have one value, or none has any. The whole column counts, since a class may be rare."""
    return len(set(_sample(table, name))) < 2 and len(text_array(table.data[name]).unique()) < 2


def _repeats_like_labels(values: list[str], may_be_small: bool) -> bool:
    distinct = len(set(values))
    if may_be_small and len(values) < 20:
        return distinct > 1 and (distinct < len(values) or len(values) < 5)
    return 0 < distinct <= len(values) / 2 and (distinct > 1 or set(values) <= TICKED | UNTICKED)


def _every_row_is_ticked(table: SourceTable, names: list[str]) -> bool:
    rows = table.data.select(names).take(list(_sampled_rows(table))).to_pylist()
    return all(any(label_key(cell) in TICKED for cell in row.values()) for row in rows)


def holds_text(table: SourceTable, options: ReadOptions) -> bool:
    """Return whether any column could be the text."""
    known = TEXT_NAMES | set(map(normalize_name, options.text_columns))
    return any(normalize_name(name) in known or _is_prose(_sample(table, name)) for name in table.data.column_names)


def _named(columns: list[str], names: set[str]) -> list[str]:
    return [column for column in columns if normalize_name(column) in names]


def _require_one(candidates: list[str], table: SourceTable, role: str, flag: str) -> list[str]:
    if len(candidates) != 1:
        problem = f"could be {' or '.join(candidates)}" if candidates else "was not found"
        raise InputError(
            f"The {role} column of {table.file} {problem}. Name it with {flag}. {_describe_columns(table)}"
        )
    return candidates


def _sampled_rows(table: SourceTable) -> range:
    """Return about 200 evenly spaced rows."""
    return range(0, len(table.data), max(len(table.data) // 200, 1))


def _sample(table: SourceTable, name: str) -> list[str]:
    """Return the sampled cells of the column as text, without the empty ones."""
    column = table.column(name)
    return list(filter(None, (as_text(column[row].as_py()) for row in _sampled_rows(table))))


def _is_prose(texts: list[str]) -> bool:
    phrase_count = sum(len(text.split()) > 1 or not text.isascii() for text in texts)
    return phrase_count > len(texts) / 2 and not texts[0].startswith(("{", "["))


def _describe_columns(table: SourceTable) -> str:
    samples = {name: _sample(table, name)[:3] for name in table.data.column_names[:30]}
    lines = [f"  {name}: {', '.join(repr(text[:40]) for text in texts)}" for name, texts in samples.items()]
    if any(texts and texts[0].startswith(("{", "[{")) for texts in samples.values()):
        lines.append("Name a nested value by its dotted path, such as data.text.")
    return "\n".join(["The columns are:", *lines])


def with_one_text_a_row(table: SourceTable, names: list[str]) -> SourceTable:
    """If each cell of the text column lists several texts, as a chatbot's intents do, give each text its own row."""
    if len(names) > 1 or not all(text.startswith("[") for text in _sample(table, names[0])):
        return table
    try:
        cells = text_array(table.column(names[0])).to_pylist()
        lists = pa.array([json.loads(cell or "[]") for cell in cells], pa.list_(pa.string()))
    except (ValueError, TypeError):  # Texts such as "[urgent] Call me" are no lists.
        return table
    texts = lists.flatten()
    if not len(texts):
        return table
    if not _is_prose(texts.drop_null().to_pylist()):
        raise InputError(f'The column "{names[0]}" of {table.file} holds lists of words. Join each list into a text.')
    say(f"{table.file}: {names[0]!r} lists {len(texts):,} texts, which are numbered as rows of their own")
    data = table.data.take(pc.list_parent_indices(lists))
    if names[0] in data.column_names:
        data = data.set_column(data.column_names.index(names[0]), names[0], texts)
    else:  # a dotted path
        data = data.append_column(names[0], texts)
    return replace(table, data=data, numbers=np.arange(1, len(data) + 1))


def read_texts(table: SourceTable, names: list[str]) -> pa.ChunkedArray:
    """Return the texts of a column. Several columns, such as a title and a body, are joined by a line break."""
    columns = [table.column(name) for name in names]
    for name, column in zip(names, columns):
        if pa.types.is_nested(column.type):
            raise InputError(f'The column "{name}" of {table.file} holds lists or objects. Choose a column of text.')
    texts = columns[0] if columns[0].type == pa.large_string() else columns[0].cast(pa.string())
    if len(columns) > 1:
        texts = pc.binary_join_element_wise(*(column.cast(pa.string()).fill_null("") for column in columns), "\n")
    if len(columns) > 1 or table.unstripped:
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, "\r\n?", "\n"))
    too_long = pc.index(pc.greater(pc.utf8_length(texts), MAX_TEXT_CHARACTERS), True).as_py()
    if too_long >= 0:
        raise InputError(
            f"Row {table.numbers[too_long]} of {table.file} has a text of over {MAX_TEXT_CHARACTERS:,} characters. "
            "Shorten it, or look for a quote that is never closed."
        )
    return texts


def has_text(texts: pa.ChunkedArray) -> np.ndarray:
    """Return a mask of the texts that are neither blank nor a spreadsheet's error."""
    return ~pc.match_substring_regex(texts, rf"^([\s\p{{Z}}]*|{ERROR_CELL})$").fill_null(True).to_numpy()


def label_columns_of(table: SourceTable, options: ReadOptions) -> list[str]:
    """Return the label columns that the table has, and any others under the same header, as Jira exports them."""
    names = list(filter(None, (match_column(table, name) for name in options.label_columns)))
    return names + [name for name, header in table.header.items() if header in names and name not in names]


def read_label_cells(table: SourceTable, split: str, options: ReadOptions) -> pa.Array:
    """Return each row's label as text. Several columns, and stored class ids, become JSON lists of names."""
    names = label_columns_of(table, options)
    if split == "unlabelled" or (split != "train" and not names):
        return pa.nulls(len(table.data), pa.string())
    for name in options.label_columns:
        resolve_column(table, name, options.flag("label_column"))
    columns = [text_array(table.column(name)).to_pylist() for name in names]
    if len(names) > 1:
        cells = _join_columns(names, columns)
    elif class_names := table.class_names(names[0]):
        cells = _name_stored_ids(table, columns[0], class_names)
    elif split != "train" and set(map(label_key, set(columns[0]))) == {"-1"}:  # Beside other labels, -1 is a class.
        cells = [None] * len(table.data)
    else:
        cells = columns[0]
    if "answer" in table.data.column_names and names != ["answer"]:
        cells = _without_rejected(table, cells, options)
    return pa.array(cells, pa.string())


def _join_columns(names: list[str], columns: list[list[str | None]]) -> list[str | None]:
    """Return each row's labels as a JSON list. A column of ticks or ones stands for the label that names it."""
    counts = Counter(cell for column in columns for cell in column)
    keys = {cell: label_key(cell or "") for cell in counts}
    blank = MISSING | {"-1"}
    filled = [cell for cell in counts if keys[cell] not in blank]
    others = [cell for cell in filled if keys[cell] not in TICKED | UNTICKED]
    if others and 10 * sum(map(counts.__getitem__, others)) < sum(map(counts.__getitem__, filled)):
        raise InputError(f"The columns {listing(names)} hold ticks, but also {others[0]!r}. Write 1 or 0 there.")
    is_one_hot = not others
    cells: list[str | None] = []
    for row in zip(*columns):
        if is_one_hot:
            labels = [name for name, cell in zip(names, row) if keys[cell] in TICKED]
        else:
            labels = [cell for cell in row if cell]
        cells.append(json.dumps(labels) if any(keys[cell] not in blank for cell in row) else None)
    return cells


def _name_stored_ids(table: SourceTable, cells: list[str | None], names: list[str]) -> list[str | None]:
    """Replace the ids of a stored `ClassLabel` with JSON lists of their names."""
    named = {}
    for cell in filter(None, dict.fromkeys(cells)):
        ids = np.ravel(json.loads(cell)).tolist()
        if not set(ids) <= set(range(-1, len(names))):
            raise InputError(
                f"Row {table.numbers[cells.index(cell)]} of {table.file} has the label {cell}, out of range for its "
                f"{len(names)} classes. Correct it, or add the class to the ClassLabel."
            )
        named[cell] = None if cell == "-1" else json.dumps([names[number] for number in ids if number >= 0])
    return [named.get(cell or "") for cell in cells]


def _without_rejected(table: SourceTable, cells: list[str | None], options: ReadOptions) -> list[str | None]:
    """Remove the labels of rows that were rejected in Prodigy, whose export keeps them."""
    answers = text_array(table.data["answer"]).to_pylist()
    rejected = sum(answer in ("reject", "ignore") for answer in answers)
    if not rejected or not set(answers) <= {"accept", "reject", "ignore", None}:
        return cells
    if len(set(cells)) == 1 and "reject" in answers:
        raise InputError(
            f'Every row of {table.file} has the label {cells[0]!r}, which its "answer" accepts or rejects. To learn '
            f"that answer, set {options.flag('label_column')} answer."
        )
    say(f'{table.file}: {rejected:,} rows have "reject" or "ignore" as their "answer", and so no label')
    return [None if answer in ("reject", "ignore") else cell for cell, answer in zip(cells, answers)]
