"""From tables of rows to items with unique ids, whose answers are understood."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice

from ...errors import TrajectoryError
from ..hashing import digest
from .answers import formats_of, resolve
from .columns import ANSWER_KEY, Columns, names_of
from .items import Item, carry_labels, item_of, require_agreement, strip_labels
from .layouts import with_layout
from .losses import warn_of_left_out_columns
from .rows import BadRow, Row, Table
from .selection import Where, passes


class TableReader:
    """Reads the tables of one source, and keeps count of bad rows."""

    def __init__(self, columns: Columns, where: Where, drop: bool, answer_key: Sequence[object] | None) -> None:
        self.columns = columns
        self.where = where
        self.drop = drop
        self.answer_key = answer_key
        self.dropped: list[str] = []
        self.ids: Counter[str] = Counter()

    @contextmanager
    def guard(self, place: str, id: object = None) -> Iterator[None]:
        """Name the row behind an error, or drop it."""
        try:
            yield
        except TrajectoryError as error:
            row = place if id is None else f"{place} (id {id})"
            message = f"{row}: {str(error).rstrip('.')}"
            if not self.drop:
                raise BadRow(f'{message}. Mend the row, or pass bad_rows="drop" (--bad-rows drop).') from None
            self.dropped.append(message)

    def items(self, table: Table, most: int | None) -> list[Item]:
        """A table's rows that pass the filter. What holds for a column is decided by most of its rows."""
        items = list(islice(self._parsed(table), most))
        if not items:
            return []
        columns = items[0].columns
        labelled = [item for item in items if carry_labels(item.choices)]
        if columns.choices and 2 * len(labelled) > len(items):
            for item in labelled:
                strip_labels(item)
        if columns.choices and columns.verbatim is None:
            n_listing = sum(item.lists_its_choices() for item in items)
            columns = replace(columns, verbatim=2 * n_listing > len(items))
        unread = [item for item in items if item.choices and item.answer and item.index is None]
        stated_format = columns.answer_format
        formats = (stated_format,) if stated_format else formats_of([item.readings for item in unread], table.name)
        usable = []
        for item in items:
            item.columns = columns
            with self.guard(item.place, item.id):
                if item.choices and item.answer and item.index is None:
                    item.index = resolve(item.answer, item.readings, formats, len(item.choices))
                require_agreement(item)
                usable.append(item)
        return [item for item in usable if table.is_stream or passes(item, self.where)]

    def _with_answer_key(self, table: Table) -> Iterable[Row]:
        if self.answer_key is not None and "file" in table.meta:
            raise TrajectoryError("answer_key= follows the rows of one file, but this is a folder. Read each file.")
        answer_key = table.answer_key if self.answer_key is None else self.answer_key
        if answer_key is None or self.columns.answer is not None:
            return table.rows
        rows = list(table.rows)
        if len(rows) > len(answer_key) or (len(rows) < len(answer_key) and table.is_whole):
            raise TrajectoryError(
                f"The answer key has {len(answer_key)} answers for the {len(rows)} rows of {table.name}."
            )
        pairs = zip(rows, answer_key, strict=False)
        return [replace(row, values={**row.values, ANSWER_KEY: answer}) for row, answer in pairs]

    def _recognised(self, rows: Sequence[Row], table: Table) -> Columns:
        readable = [row for row in rows if not row.fault]
        names = names_of(readable)
        if not names:
            return self.columns
        columns = replace(self.columns, answer=ANSWER_KEY) if ANSWER_KEY in names else self.columns
        columns = columns.checked(names, table)
        columns = with_layout(columns, names, readable)
        columns = columns.completed(names, readable, table)
        warn_of_left_out_columns(columns, names, readable, table)
        return columns

    def _parsed(self, table: Table) -> Iterator[Item]:
        rows = iter(self._with_answer_key(table))
        start = list(islice(rows, 1 if table.is_stream else None))
        columns = self._recognised(start, table)
        for row in chain(start, rows):
            item = None
            with self.guard(row.place, row.values.get(str(columns.id))):
                item = item_of(row, columns, table)
            if item is not None:
                self._give_id(item)
                if not table.is_stream or passes(item, self.where):
                    yield item

    def _give_id(self, item: Item) -> None:
        """Ids are given before any filter or sample, so that they do not depend on those."""
        context = [part for part in (item.passage, item.turns) if part]
        base = item.id or digest(item.text, item.choices, *context)[:12]
        if self.ids[base] and item.id:
            item.notes.append("repeat an earlier row's id, and so get a suffix")
        self.ids[base] += 1
        item.id = base if self.ids[base] == 1 else f"{base}-{self.ids[base]}"
        while item.id != base and self.ids[item.id]:
            item.id += "+"
        if item.id != base:
            self.ids[item.id] += 1
