"""Tables for spreadsheets."""

import pandas as pd


def _as_text(cell: object) -> object:
    starts_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(tuple("=+-@＝＋－＠")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if starts_formula else cell


def as_csv(table: pd.DataFrame) -> bytes:
    """A table and its index. Text that would start a formula gets a leading apostrophe."""
    safe = table.reset_index().astype(object).map(_as_text).rename(columns=_as_text)
    return safe.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig", "backslashreplace")
