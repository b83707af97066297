"""All that is known of earlier releases. A file is brought up to date when it is opened, and never changed on disk.

Releases 0.1 and 0.2 wrote version 1 of the format, and 0.3 wrote version 2. A variable that a release did not measure
stays absent, and so do the statistics that need it.
"""

import codecs
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ...errors import TrajectoryError
from ...prompts.hashing import digest
from ..provenance import differences
from ..record import Record
from ..schema import FORMAT_VERSION, INPUT, SETUP, Array
from ..setups import OWN, with_setup
from ..variables import FED_TEXT

# The description of a folder's work may lack these, and the folder still resumes.
ADDED_LATER = (
    *(INPUT, FED_TEXT),
    *"stage component question_start source_group window_rotation window_update_size asked".split(),
)
# Version 1 hashed only these attributes, so results that differed in others could be joined.
HASHED_IN_1 = """weights dtype stack lens competitor edits user_hooks width method component layers tail floor
differences over positions receivers answers target normalize calibrate""".split()
SWEEPS = ("patch_sweep", "skip_sweep", "substitution_sweep", "span_effects")
WITH_FLOORS = (*SWEEPS, "edge_sweep", "circuit", "steering_sweep")
# By kind, the tables and figures that the command line of 0.1 wrote besides summary.csv. It kept no record of them.
OUTPUTS_OF_1 = {
    "run": """prompt.csv regime_sensitivity.csv heads.csv regimes margins state_motion contributions first_trajectory
        heads first_top_tokens baselines rotation span_cosine""",
    "geometry": "group_start_end.csv baselines rotation span_magnitude span_cosine span_mean",
    "token_span_map": "span_token_mean span_token_variance",
    "centroid_tokens": "group_layer.csv top_tokens_[0-9] top_tokens_[0-9][0-9]",
    "similarity": "layer.csv metric_group_other_group.csv similarity similarity_matrix layer_gap",
    "probe_sweep": "probe",
    "probe_scores": "prompt.csv",
    "comparison": "prompt.csv layer.csv from_regime_to_regime.csv margin_shift",
    "replay": "layer.csv replay",
    "skip_sweep": "prompt_window.csv skip_sweep",
    "substitution_sweep": "prompt_source.csv substitution",
    "span_effects": "prompt_span.csv effect_based.csv control.csv span_effects span_text",
    "order_control": "prompt_rotation.csv layer_option.csv label_preference",
}
WITHDRAWN = "It was stored as a finding, but its controls were too short to give a verdict."


def upgraded(stored: xr.Dataset) -> xr.Dataset:
    """A file's content as this release would hold it. Every measured number stays."""
    steps = (_from_version_1, _from_version_2)[stored.attrs["format_version"] - 1 :]
    for step in steps:
        stored = step(stored)
    return stored.assign_attrs(format_version=FORMAT_VERSION)


def _from_version_1(stored: xr.Dataset) -> xr.Dataset:
    result = stored.copy()
    if "prompt_row" in result:  # a shard
        result.attrs.setdefault("run", "")
    if result.attrs.get("kind") in ("substitution_sweep", "replay"):
        result.attrs.setdefault("method", "step")  # where it is not recorded, there were no other terms
    if result.attrs.get("kind") in SWEEPS:
        result.attrs["metric"] = "margin"
    if result.attrs.get("kind") == "patch_sweep":
        result.attrs["draws"] = 1
    if result.attrs.get("kind") in ("geometry", "skip_sweep") and "fragile" in result:
        result.attrs["corrected"] = 0  # the windows came from the paper's rotation
    if result.attrs.get("kind") == "comparison" and "choice_margin" not in result:
        result.attrs["n_prompts"] = result["prompt"].size
    if "reasoning" in result.attrs and "n_steps" in result and "chain_status" not in result:
        result = _with_chain_status(result)
    if "prompt" not in result.dims or not (SETUP in result or "prompt_hash" in result):
        return result
    earlier_hash = digest({name: stored.attrs.get(name) for name in HASHED_IN_1})
    return with_setup(result, stored.assign_attrs({OWN: earlier_hash}))


def _with_chain_status(steps: xr.Dataset) -> xr.Dataset:
    """Version 1 did not record whether the model finished a chain that it wrote."""
    with_steps = "whole" if steps.attrs["reasoning"] == "given" else "unknown"
    status = np.where(steps["n_steps"].values > 0, with_steps, "empty").astype(object)
    fields = list(steps.attrs.get("metadata", ()))
    fields.insert(fields.index("sentence") + 1 if "sentence" in fields else len(fields), "chain_status")
    return steps.assign(chain_status=(steps["n_steps"].dims, status)).assign_attrs(metadata=fields)


def _from_version_2(stored: xr.Dataset) -> xr.Dataset:
    result = stored.copy()
    if "tokens" in result.attrs and "rejoined" not in result.attrs:  # which all results of 0.3 have
        result.attrs["joined_with_space"] = 1
    if result.attrs.get("kind") == "steering_sweep" and result.get("is_finding", False):
        result["is_finding"] = False
        result.attrs["doubts"] = json.dumps([*Record(result).doubts, WITHDRAWN])
    return result


def with_floor(result: xr.Dataset) -> xr.Dataset:
    """A sweep that measured no `rounding_floor` gets the most that its `noise` allows.

    The noise bounds how far rounding moves a margin, and so a log-probability. The KL is of second order in it. Other
    metrics have no such bound. A folder's description must not get this floor, which would loosen resuming's checks.
    """
    record = Record(result)
    power = {"margin": 1, "log_probability": 1, "kl": 2}.get(record.metric)
    if record.kind not in WITH_FLOORS or "rounding_floor" in result.attrs or power is None:
        return result
    return result.assign_attrs(rounding_floor=record.noise**power)


def require_same_joins(before: xr.Dataset, after: xr.Dataset) -> None:
    """Up to 0.2 every answer was joined to its text with a space. Only equal tokens show that nothing changed."""
    is_mixed = differences(before.attrs, after.attrs, ["joined_with_space"])
    if is_mixed and differences(before.attrs, after.attrs, ["tokens", "option_tokens", "answers"]):
        raise TrajectoryError(
            "One run is from release 0.2 or earlier, which joined some answers to their text otherwise, and the two "
            "did not feed and score the same tokens. Trace the earlier one again."
        )


def keeps_its_statistics(comparison: xr.Dataset) -> bool:
    """A comparison of 0.1 lacks the values from which its statistics follow, so it must still be whole."""
    if "choice_margin" in comparison:
        return False
    means = [comparison["flipped"].mean(), comparison["choice_shift"].mean()]
    stored = [comparison["flip_share"], comparison["mean_choice_shift"]]
    is_whole = comparison["prompt"].size == comparison.attrs.get("n_prompts") and not stored[0].ndim
    if not (is_whole and np.allclose(means, stored, equal_nan=True)):
        raise TrajectoryError("An earlier release made this comparison. Select from the runs, and compare them again.")
    return True


def upgraded_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """0.1 gave its runs no name. Such a folder gets one when it is next written to, and adopts its shards."""
    return {"run": "", "adopted": (), **stored}


def unproven_rows(run: str, by_shard: Iterable[Array]) -> list[int]:
    """Nothing ties the shards of a run without a name to it, so resuming checks a row of each."""
    return [] if run else [rows[0] for rows in by_shard]


def unrecorded_outputs(folder: Path, kind: str) -> dict[str, bytes]:
    """The files that 0.1 wrote beside a result of this kind, if it wrote any. Its tables open with a BOM."""
    summary = folder / "summary.csv"
    if not (summary.is_file() and summary.read_bytes().startswith(codecs.BOM_UTF8)):
        return {}
    patterns = [name if name.endswith(".csv") else f"figures/{name}.png" for name in OUTPUTS_OF_1.get(kind, "").split()]
    paths = [summary, *(path for pattern in patterns for path in folder.glob(pattern))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def partly_stored(shapes: Collection[tuple[str, frozenset[tuple[str, tuple[int, ...]]]]], folder: Path) -> set[str]:
    """From each shard's run and shapes, the variables that the release which began the folder did not write.

    The shards of 0.1 name no run, so only their shapes can show that they are of different ones.
    """
    if sum(not run for run, _ in shapes) > 1:
        raise TrajectoryError(f"The shards in {folder} are from different runs. Start it again.")
    names = [{name for name, _ in of_shard} for _, of_shard in shapes]
    return set.union(*names) - set.intersection(*names)
