"""Telling a bad row from a bad call."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import TrajectoryError


class BadRow(TrajectoryError):  # noqa: N818
    """One row is unusable, and the others may be fine. Where the row may be sound, `remedy` says what else to do."""

    def __init__(self, message: str, remedy: str = "Mend the row") -> None:
        super().__init__(message)
        self.remedy = remedy


class BadCall(TrajectoryError):  # noqa: N818
    """The arguments do not fit the table, so dropping rows is no remedy."""


class Ambiguous(TrajectoryError):  # noqa: N818
    """The rows that were read do not settle how a column is meant."""


class Faults:
    """Collects bad rows. Unless they are to be dropped, `settle` refuses them."""

    def __init__(self, drop: bool) -> None:
        self.drop = drop
        self.messages: list[str] = []
        self.first: BadRow | None = None

    @contextmanager
    def guard(self, place: str, id: object = None) -> Iterator[None]:
        """Note an error as this row's, and go on."""
        try:
            yield
        except BadCall:
            raise
        except TrajectoryError as error:
            row = place if id is None else f"{place} (id {id})"
            message = f"{row}: {str(error).rstrip('.')}"
            self.messages.append(message)
            self.first = self.first or (BadRow(message, error.remedy) if isinstance(error, BadRow) else BadRow(message))

    def settle(self, n_usable: int) -> None:
        """Name the first bad row. If most rows are bad, the fault is more likely in the call."""
        if self.drop or self.first is None:
            return
        n_bad = len(self.messages)
        if n_bad <= max(n_usable, 1):
            raise BadRow(f'{self.first}. {self.first.remedy}, or pass bad_rows="drop".')
        dropping = ' If those rows are at fault, pass bad_rows="drop".' if n_usable else ""
        raise BadCall(
            f"{self.first}. {n_bad} of the {n_bad + n_usable} rows cannot be read in this way, so check which columns "
            f"are named. A function of the row can stand in place of a column's name.{dropping}"
        )
