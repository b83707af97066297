"""Whether two things are the same work: by their descriptions, and by their numbers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ...errors import listing
from ..kind import Kind
from ..provenance import differences
from ..record import Record
from ..schema import SETUP, Array, Variables, with_variables
from . import netcdf
from .folder import ROW, Shard, variables_of
from .upgrades import ADDED_LATER

# The noise bounds single values. The root mean square of many of them stays well below it.
LARGEST = 1.5
TYPICAL = 0.5
MANY = 32
LEAST = 1e-3  # another processor may differ by this much,
ROUNDING = 1e-4  # or by this share of the values
# These are in the unit of the metric, which may be tiny. They may differ by a share of the largest, and by some floors.
IN_METRIC = ("shift", "exact_shift", "live_shift", "final_metric", "empty_metric", "circuit_metric")
SHARE = 0.01
FLOORS = 30  # about seven deviations of one prompt's rounding
# A text is compared by these together. Only one that was written as a check has a `lead`: for each of its tokens,
# by how many logits it came ahead of the next best.
OF_A_TEXT = ("new_id", "log_probability", "lead")
HEADROOM = 2.0  # the noise was measured on prompts, not on the many tokens that follow them


def mismatches(stored: xr.Dataset, wanted: xr.Dataset) -> list[str]:
    """What differs between two descriptions of the same work."""
    ids = stored["prompt"].values
    wanted_ids = wanted["prompt"].values
    if not np.array_equal(ids, wanted_ids):
        odd = sorted(set(ids) ^ set(wanted_ids))
        detail = f"in one only: {listing(odd)}" if odd else "in another order"
        return [f"prompts: {len(ids)} against {len(wanted_ids)} ({detail})"]
    lines = differences(stored.attrs, wanted.attrs)
    for name, values in wanted.variables.items():
        if name == SETUP or (name in ADDED_LATER and name not in stored.variables):
            continue
        if name not in stored.variables:
            lines.append(f"{name}: new")
        elif stored.variables[name].equals(values):
            continue
        elif _is_measured(wanted, name) and stored[name].shape == values.shape:
            allowed = (SHARE + wanted.attrs["noise"]) * np.abs(np.nan_to_num(values.values)).max()
            if not np.allclose(stored[name].values, values.values, rtol=0, atol=allowed, equal_nan=True):
                lines.append(f"{name}: from another run")
        elif values.dims[:1] != ("prompt",) or stored[name].shape != values.shape:
            lines.append(f"{name}: {listing(stored[name].values.flat)} against {listing(values.values.flat)}")
        else:
            rows = zip(ids, stored[name].values, values.values, strict=True)
            if changed := [id for id, old, new in rows if netcdf.to_json(old) != netcdf.to_json(new)]:
                lines.append(f"{name} of prompt {listing(changed)}")
    return lines


def _is_measured(frame: xr.Dataset, name: Hashable) -> bool:
    """Whether a variable comes from an earlier phase or from a run, which another processor rounds otherwise."""
    return name in frame.data_vars and frame[name].dtype.kind == "f" and "prompt" not in frame[name].dims


@dataclass(frozen=True)
class Evidence:
    """Compares the numbers of some prompts, within a run's noise.

    Attributes:
        names: The variables that are compared.
        scaled: Those among them that are judged by their own size and the `floor`, and not by the noise of margins.
        ids: The ids of all the run's prompts.
    """

    names: tuple[str, ...]
    scaled: tuple[str, ...]
    noise: float
    floor: float
    ids: Array

    @classmethod
    def of(cls, kind: Kind, *frames: xr.Dataset) -> "Evidence":
        """The evidence for work of one kind, at the largest noise that any of its descriptions gives."""
        first = frames[0]
        is_precise = first.attrs["dtype"] in ("float32", "float64")
        metric = Record(first).metric
        # A prompt without an answer follows its own choice, so a tie can move its shift far. A function follows none.
        follows_choices = first.attrs.get("n_unanswered") or np.any(first.get("answer") == "")
        is_steady = "<" in metric or not follows_choices
        decided = [name for name in kind.decided if is_precise or (is_steady and name in IN_METRIC)]
        names = (*kind.evidence, *decided)
        in_margins = [] if metric != "margin" or kind.name == "phase" else names if is_precise else kind.evidence
        scaled = tuple(name for name in IN_METRIC if name not in in_margins)
        noise = max(Record(frame).noise for frame in frames)
        floor = max(Record(frame).rounding_floor for frame in frames)
        return cls(names, scaled, noise, floor, first["prompt"].values)

    def sample(self, rows: Array, variables: Variables) -> xr.Dataset:
        """The evidence among some rows' variables, indexed by row."""
        kept = {name: item for name, item in variables.items() if name in self.names}
        return with_variables(xr.Dataset(coords={"prompt": rows}), kept)

    def stored(self, shards: Sequence[Shard], rows: Array) -> list[xr.Dataset]:
        """The evidence that each shard has on these rows."""
        paths = [shard.path for shard in shards if np.isin(shard.rows, rows).any()]
        contents = [netcdf.read(path, lambda name, shape: name not in (ROW, *self.names)) for path in paths]
        samples = [self.sample(content[ROW].values, variables_of(content)) for content in contents]
        return [sample.isel(prompt=np.isin(sample["prompt"].values, rows)) for sample in samples]

    def disagreement(self, first: xr.Dataset, second: xr.Dataset) -> str:
        """A difference beyond noise on a row that both samples have, in words; "" if there is none."""
        rows = np.intersect1d(first["prompt"].values, second["prompt"].values)
        if not len(rows):
            return ""
        if found := _other_text(first, second, LARGEST * self.noise + LEAST):
            return f"the text of prompt {self.ids[found[0]]!r} {found[1]}"
        shared = [name for name in self.names if name in first and name in second and name not in OF_A_TEXT]
        for name in shared:
            one = first[name].sel(prompt=rows).values.astype(float)
            other = second[name].sel(prompt=rows).values.astype(float)
            if one.shape != other.shape or (np.isnan(one) != np.isnan(other)).any():
                return f"{name} has other entries"
            change = one - other
            if name == "score":  # the noise is that of margins, which a shift of all options does not move
                n_options = (~np.isnan(change)).sum(-1, keepdims=True)
                change -= np.nansum(change, -1, keepdims=True) / n_options.clip(1)
            errors = np.nan_to_num(np.abs(change)).reshape(len(rows), -1)
            rounding = max(LEAST, ROUNDING * np.nan_to_num(np.abs(one)).max())
            is_broad = errors.size >= MANY and np.sqrt((errors**2).mean()) > TYPICAL * self.noise + rounding
            differs = is_broad or errors.max() > LARGEST * self.noise + rounding
            if name in self.scaled:
                differs = errors.max() > (SHARE + self.noise) * np.nan_to_num(np.abs(one)).max() + FLOORS * self.floor
            if differs:
                worst = rows[errors.max(1).argmax()]
                return f"{name} of prompt {self.ids[worst]!r} differs by {errors.max():.3g}"
        return ""


def _other_text(first: xr.Dataset, second: xr.Dataset, noise: float) -> tuple[int, str] | None:
    """A row whose two texts come from different work, and what shows that.

    Rounding can decide a near tie either way, and then all that follows differs. So where two texts part, that step
    must have been such a tie. Where they do not part, they must be equally likely.
    """
    leads = first.get("lead", second.get("lead"))
    if leads is None or "new_id" not in first or "new_id" not in second:
        return None
    bound = HEADROOM * noise
    rows: Array = np.intersect1d(first["prompt"].values, second["prompt"].values)
    for row in rows:
        one = first.sel(prompt=row)
        other = second.sel(prompt=row)
        lead = leads.sel(prompt=row).values
        parting = np.flatnonzero(one["new_id"].values != other["new_id"].values)
        if len(parting):
            if not lead[parting[0]] <= bound:
                return row, f"has another new token {parting[0]}"
            continue
        change = abs(float(one["log_probability"] - other["log_probability"]))
        n_tokens = np.count_nonzero(~np.isnan(lead))
        if change > bound * n_tokens**0.5:
            return row, f"differs in log_probability by {change:.3g}"
    return None
