"""The largest values of a result, in words."""

from collections.abc import Callable, Iterator

import xarray as xr

from ..causal.shifts import floor_of
from .cells import N_NAMED, Cells, cells_of, is_unsure, sides_of
from .finding import Account, Finding, in_units, metric_of


def tell_largest(result: xr.Dataset, account: Account) -> Iterator[str]:
    """The few largest of each sign, the very largest also if it is not clear, and what their numbers are."""
    if (cells := cells_of(result, 0)) is None:
        return
    floor = floor_of(result)
    best = cells.headlines
    order = sorted(range(len(best)), key=lambda cell: (cells.confirmed[cell] is None, -abs(best[cell].value)))
    sides = sides_of(result)
    for sign, does in zip((sides.sign, -sides.sign), sides.words, strict=True):
        on_side = [cell for cell in order if sign * best[cell].value > floor]
        standing = [cell for cell in on_side if _stands(best[cell], result)][:N_NAMED]
        if standing:
            yield f"What {does} most: {'; '.join(_cited(cells, cell, account) for cell in standing)}."
        if on_side and on_side[0] not in standing:
            doubt = "chance could explain it" if best[on_side[0]].is_clear is None else "it fails the test"
            yield f"The largest {cells.noun} that {does} is {_cited(cells, on_side[0], account)}, but {doubt}."
    if not account.findings:
        yield f"No {cells.noun} moves {metric_of(result)} by more than rounding can."
        return
    verb = "raises" if sides.sign > 0 else "lowers"
    reading = f" Patching a part that {sides.words[0]} {verb} it." if sides.is_of_parts else ""
    yield f"The numbers are shifts of {metric_of(result)}{in_units(result)}.{reading}"
    headlines = [finding for finding in account.findings if finding in best]
    for finding in {own.quantity: own for own in headlines}.values():
        yield _basis(finding, [own for own in headlines if own.quantity == finding.quantity], cells)


def _stands(finding: Finding, result: xr.Dataset) -> bool:
    return not is_unsure(finding, result) if finding.is_clear is None else finding.is_clear


def _cited(cells: Cells, cell: int, account: Account) -> str:
    """The confirmed value comes first, and an estimate is marked."""
    mean = cells.means[cell]
    name = f"“{mean.subject}”" if cells.noun == "edit" else mean.subject
    if confirmed := cells.confirmed[cell]:
        return f"{name}, {confirmed.name} {account.add(confirmed)} ({mean.name} {account.add(mean)})"
    return f"{name}, {'estimated ' if mean.is_estimated else ''}{account.add(mean)}"


def _basis(finding: Finding, alike: list[Finding], cells: Cells) -> str:
    """Of which prompts the findings of one quantity are, and how they are corrected."""
    counts = {own.count for own in alike}
    most = max(counts, key=lambda count: count.n)
    basis = f"A {finding.quantity.replace('_', ' ')} is of {'up to ' if len(counts) > 1 else ''}{most}"
    if finding.is_clear is not None:
        return f"{basis}, and its test is {finding.correction}."
    if finding.quantity == "confirmed_shift":
        return f"{basis}, so the choice of the {cells.noun} does not favour it. They are too few for a test."
    return f"{basis}, too few to tell the largest of {cells.n_all:,} {cells.noun}s from the luck of the draw."


def tell_peak(quantity: str, words: str, style: str = "") -> Callable[[xr.Dataset, Account], Iterator[str]]:
    """The `tell` of a kind whose finding is the largest value of one variable, which `words` name."""

    def tell(result: xr.Dataset, account: Account) -> Iterator[str]:
        values = result[quantity]
        if values.isnull().all() or not account.count.n:
            return
        row = result.isel(abs(values).argmax(values.dims)) if values.ndim else result
        subject = ", ".join(f"{dim} {row[dim].item()}" for dim in values.dims)
        peak = account.cite(row, quantity, account.count, style, subject=subject)
        yield f"{words} is {peak}, over {peak.count}."
        if values.size > 1:
            yield f"It is that of {subject}, picked from {values.size:,} rows, which its interval does not allow for."

    return tell
