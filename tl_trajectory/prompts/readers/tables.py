"""From tables of rows to items with unique ids, whose answers are understood."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from ...errors import TrajectoryError
from ..hashing import digest
from .answers import formats_of, resolve
from .columns import ANSWER_KEY, Columns
from .doubts import check_left_out
from .faults import Faults
from .items import Item, item_of, require_agreement
from .layouts import one_for_each_question, unnested, with_layout
from .meanings import settle_meanings
from .rows import Row, Table
from .selection import Where, passes


class TableReader:
    """Reads the tables of one source. `names` collects their columns."""

    def __init__(self, columns: Columns, where: Where, drop: bool, answer_key: Sequence[object] | None) -> None:
        self.columns = columns
        self.where = where
        self.answer_key = answer_key
        self.faults = Faults(drop)
        self.names: set[str] = set()
        self.ids: Counter[str] = Counter()

    def read(self, tables: Iterable[Table], first: int | None, limit: int | None) -> list[Item]:
        """The items of as many tables as it takes to have the `first`."""
        items: list[Item] = []
        for table in tables:
            if table.is_stream and first is None and limit is not None:
                raise TrajectoryError(
                    f"limit={limit} draws a sample, but a stream may have no end. "
                    "Pass first= to say how many rows to draw from."
                )
            items += self._items(table, first if table.is_stream else None)
            if not table.is_whole or (first is not None and len(items) >= first):
                break
        return items

    def _items(self, table: Table, n_rows: int | None) -> list[Item]:
        """A table's rows that pass the filter."""
        asked: set[str] = set()
        items = list(islice(self._parsed(table, asked), n_rows))
        self.faults.settle(len(items))
        if not items:
            return []
        check_left_out(items, asked, table)
        columns = settle_meanings(items, table.name)
        unread = [item for item in items if item.choices and item.answer and item.index is None]
        stated_format = columns.answer_format
        formats = (stated_format,) if stated_format else formats_of([item.readings for item in unread], table.name)
        usable = []
        for item in items:
            item.columns = columns
            with self.faults.guard(item.place, item.id):
                if item.choices and item.answer and item.index is None:
                    item.index = resolve(item.answer, item.readings, formats, item.choices)
                require_agreement(item)
                usable.append(item)
        self.faults.settle(len(usable))
        return [item for item in usable if table.is_stream or passes(item, self.where)]

    def _rows(self, table: Table) -> Iterable[Row]:
        """One for each prompt, with its entry of any answer key."""
        if self.answer_key is not None and "file" in table.meta:
            raise TrajectoryError("answer_key= follows the rows of one file, but this is a folder. Read each file.")
        questions = chain.from_iterable(one_for_each_question(unnested(row)) for row in table.rows)
        answer_key = table.answer_key if self.answer_key is None else self.answer_key
        if answer_key is None or self.columns.answer is not None:
            return questions
        rows = list(questions)
        if len(rows) > len(answer_key) or (len(rows) < len(answer_key) and table.is_whole):
            raise TrajectoryError(
                f"The answer key has {len(answer_key)} answers for the {len(rows)} rows of {table.name}."
            )
        pairs = zip(rows, answer_key, strict=False)
        return [replace(row, values={**row.values, ANSWER_KEY: answer}) for row, answer in pairs]

    def _recognised(self, rows: Sequence[Row], table: Table) -> Columns:
        readable = [row for row in rows if not row.fault]
        names = list(dict.fromkeys(name for row in readable for name in row.values))
        self.names.update(names, table.meta)
        if not names:
            return self.columns
        columns = replace(self.columns, answer=ANSWER_KEY) if ANSWER_KEY in names else self.columns
        columns = columns.checked(names, readable[0], table)
        columns = with_layout(columns, names, readable)
        return columns.completed(names, readable, table)

    def _parsed(self, table: Table, asked: set[str]) -> Iterator[Item]:
        rows = iter(self._rows(table))
        start = list(islice(rows, 1 if table.is_stream else None))
        columns = self._recognised(start, table)
        for row in chain(start, rows):
            item = None
            with self.faults.guard(row.place, row.values.get(str(columns.id))):
                item = item_of(row, columns, table, asked)
            if table.is_stream:  # which may never end
                self.faults.settle(1)
            if item is not None:
                self._give_id(item)
                if not table.is_stream or passes(item, self.where):
                    yield item

    def _give_id(self, item: Item) -> None:
        """Ids are given before any filter or sample, so that they do not depend on those."""
        context = [part for part in (item.passage, item.turns, item.tools, item.ending, item.sets) if part]
        base = item.id or digest(item.text, item.choices, *context)[:12]
        if self.ids[base] and item.id:
            item.notes.append("repeat an earlier row's id, and so get a suffix")
        self.ids[base] += 1
        item.id = base
        if self.ids[base] > 1:
            item.id += f"-{self.ids[base]}"
            while self.ids[item.id]:
                item.id += "+"
            self.ids[item.id] += 1
