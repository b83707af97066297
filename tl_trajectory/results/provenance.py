"""The attributes that say how a result was made."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import xarray as xr

from .. import __version__
from .record import ROLES
from .schema import FORMAT_VERSION

UNFITTED = ("norm", "raw")  # the lenses that a name alone gives
IN_WORDS = {
    "tokens": "the tokens that are fed (by other texts, another tokenizer or chat template, or another release's rule "
    "for where the cue and the answers go)",
    "sampler": "how tokens are drawn (at another temperature, or by a release in which a seed gives other texts)",
}


@cache
def _versions() -> str:
    versions = [f"tl_trajectory {__version__}"]
    for name in ("transformer-lens", "transformers", "torch", "numpy", "scipy", "scikit-learn", "xarray"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions)


def provenance(kind: str, source: xr.Dataset | None = None, **settings: object) -> dict[str, Any]:
    """Attributes for a new result: those of its source, then its own settings."""
    inherited = source.attrs if source is not None else {}
    return {**inherited, "kind": kind, "format_version": FORMAT_VERSION, "versions": _versions(), **settings}


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: Iterable[str] | None = None) -> list[str]:
    """One line for each attribute that differs; by default among all that affect the numbers."""
    if names is None:
        shared = {name for name in first.keys() & second.keys() if ROLES[name].compared != "never"}
        names = sorted(shared | {name for name in first.keys() ^ second.keys() if ROLES[name].compared == "always"})
    return [
        IN_WORDS.get(name) or f"{name}: {str(first.get(name))[:200]} against {str(second.get(name))[:200]}"
        for name in names
        if first.get(name) != second.get(name)
    ]
