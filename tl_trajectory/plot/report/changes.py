"""The written texts whose score changed between conditions, with both versions together."""

from typing import Any

import xarray as xr

from ...analysis.causal.texts import COMPLETIONS, SIDES, TEXT_COMPARISON, changed_texts, compare_texts, score_names
from ...errors import TrajectoryError

MOST_TEXTS = 200


def changes_of(named: dict[Any, Any]) -> list[tuple[str, list[Any]]]:
    """Tables under their notes: of each comparison, or of each condition against the first."""
    (first_name, first), *others = named.items()
    if first.attrs["kind"] == TEXT_COMPARISON.name:
        return [_listed(own, *(f"{name} {side}".strip() for side in SIDES)) for name, own in named.items()]
    lists = []
    for name, other in others if first.attrs["kind"] == COMPLETIONS.name and score_names(first) else ():
        try:
            lists.append(_listed(compare_texts(first, other), str(first_name), str(name)))
        except TrajectoryError as refusal:
            lists.append((f"The texts of {first_name} and {name} do not pair up. {refusal}", []))
    return lists


def _listed(comparison: xr.Dataset, before: str, after: str) -> tuple[str, list[Any]]:
    changed = changed_texts(comparison)
    rows = []
    for _, own in changed.head(MOST_TEXTS).iterrows():
        scores = [f"{name}: {own[f'{name}_before']:g} → {own[f'{name}_after']:g}" for name in score_names(comparison)]
        rows.append([own["text"], own["completion_before"], own["completion_after"], "\n".join(scores)])
    note = f"From {before} to {after}, a score changes in {len(changed):,} pair(s) of texts."
    note += f" These are the first {MOST_TEXTS}." * (len(changed) > MOST_TEXTS)
    note += " The k-th samples of a prompt are a pair, and may also differ by chance." * (
        comparison.sizes["sample"] > 1
    )
    return note, [["Prompt", before, after, "Scores"], *rows] if rows else []
