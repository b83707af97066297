"""What any result says, in the few plain sentences that the report and the command line open with."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from ...errors import TrajectoryError
from ...results.schema import Result
from ...stats.independence import group_numbers
from ..catalog import kind_of, restated
from ..causal.texts import score_names
from ..decisions.compare import compare
from .finding import Account, Count
from .runs import tell_run


def row_of(table: pd.DataFrame, place: int) -> pd.Series:
    """One run's row of a summary, without the columns that only the other runs have."""
    row = table.iloc[place]
    return row.drop([name for name in row.index[row.isna()] if not name.endswith(("_low", "_high", "_layer"))])


def account_of(result: Result, row: pd.Series | None = None) -> Account:
    """That of one result. A run's is read from its `row` of a summary."""
    account = Account(count=Count.of(group_numbers(result))) if "prompt" in result.dims else Account()
    if row is None:
        account.sentences += kind_of(result).tell(restated(result), account)
    else:
        account.sentences += tell_run(restated(result), row, account)
    return account


def _contrast(first: xr.Dataset, other: xr.Dataset) -> Account:
    try:
        change = compare(first, other)
    except TrajectoryError:
        return Account(["They cannot be paired prompt by prompt."])
    return account_of(change)


def untold_caveats(table: pd.DataFrame, accounts: list[tuple[str, Account]]) -> list[str]:
    """Those of a summary that these accounts have not said already."""
    said = tuple(sentence for _, account in accounts for sentence in account.sentences)
    return [note for note in table.attrs.get("caveats", ()) if not note.endswith(said)]


def conclusions(results: Mapping[Any, Any], table: pd.DataFrame) -> list[tuple[str, Account]]:
    """Each result's account under its name, after any contrasts. For runs, `table` is their summary with no groups."""
    if next(iter(results.values())).attrs["kind"] == "run":
        rows = enumerate(results.items())
        accounts = [(str(name), account_of(run, row_of(table, place))) for place, (name, run) in rows]
    else:
        accounts = [(str(name), account_of(result)) for name, result in results.items()]
        if not all(map(score_names, results.values())):
            return accounts
    (first_name, first), *others = results.items()
    return [(f"From {first_name} to {name}", _contrast(first, other)) for name, other in others] + accounts
