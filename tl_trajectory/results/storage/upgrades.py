"""Bringing a file of an earlier format up to date when it is opened. The file itself is never changed."""

import numpy as np
import xarray as xr

from ...prompts.hashing import digest
from ..schema import FORMAT_VERSION, SETUP
from ..setups import OWN, with_setup

# Version 1 hashed only these attributes, so results that differed in others could be joined.
HASHED_IN_1 = """weights dtype stack lens competitor edits user_hooks width method component layers tail floor
differences over positions receivers answers target normalize calibrate""".split()


def upgraded(stored: xr.Dataset) -> xr.Dataset:
    """A file's content as this release would hold it. Every number stays."""
    if stored.attrs["format_version"] == FORMAT_VERSION:
        return stored
    result = stored.assign_attrs(format_version=FORMAT_VERSION)
    if result.attrs.get("kind") in ("substitution_sweep", "replay"):
        result.attrs.setdefault("method", "step")  # where it is not recorded, there were no other terms
    if result.attrs.get("kind") in ("patch_sweep", "skip_sweep", "substitution_sweep", "span_effects"):
        result.attrs["metric"] = "margin"
    if result.attrs.get("kind") == "patch_sweep":
        result.attrs["draws"] = 1
    if result.attrs.get("kind") in ("geometry", "skip_sweep") and "fragile" in result:
        result.attrs["corrected"] = 0  # the windows came from the paper's rotation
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
