"""The attributes that say how a result was made."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from typing import Any, Literal, NamedTuple

import xarray as xr

from .. import __version__
from .schema import FORMAT_VERSION

UNFITTED = ("norm", "raw")  # the lenses that a name alone gives
# Names the prompts whose answers are joined otherwise than up to release 0.2. Results of those releases lack it.
REJOINED = "rejoined"


class Role(NamedTuple):
    """What an attribute takes part in.

    Attributes:
        is_setting: Whether each prompt's numbers depend on it, so that it is in their hash.
        compared: When it must agree between the parts of one piece of work.
    """

    is_setting: bool = True
    compared: Literal["always", "where both have it", "never"] = "always"


# Any other attribute is a setting and is always compared, so a new one cannot be forgotten.
_NAMES = {
    Role(False, "never"): """versions layout layout_reason device noise model revision format_version doubts data
        has_chat_template chat_cue setup rejoined weights_rounded lens_doubts transfer variance_explained n_groups
        lasting_doubts rounding_floor""",
    Role(False, "always"): """tokens template option_tokens metadata left_out after shard unfinished keep top_tokens
        vocabulary_size centered_weights head_component caveat groups""",
    Role(False, "where both have it"): "sizes weights_checksum mixers seed threshold control",
    Role(True, "where both have it"): "chat_date given_option_tokens",
}
ROLES = defaultdict(Role, {name: role for role, names in _NAMES.items() for name in names.split()})
IN_WORDS = {
    "tokens": "the tokens that are fed (by other texts, another tokenizer or chat template, or another release's rule "
    "for where the cue and the answers go)",
    "sampler": "how tokens are drawn (at another temperature, or by a release in which a seed gives other texts)",
}


@cache
def _versions() -> str:
    versions = [f"tl_trajectory {__version__}"]
    for name in ("transformer-lens", "transformers", "torch", "numpy", "scipy", "scikit-learn", "xarray"):
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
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


def other_joins(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """In words, if one result is of an earlier release that joined some of the other's answers otherwise; else ""."""
    recorded = [attrs[REJOINED] for attrs in (first, second) if REJOINED in attrs]
    if len(recorded) != 1 or not recorded[0]:
        return ""
    return f"the join of the answers to their text, which has changed since release 0.2 for prompt {recorded[0]}"
