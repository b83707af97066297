"""Whether two writings of the same prompts differ by more than rounding explains."""

import numpy as np
import xarray as xr

from ..schema import Array

# A text is compared by these together. Only one that was written as a check has a `lead`: for each of its tokens,
# by how many logits it came ahead of the next best.
OF_A_TEXT = ("new_id", "log_probability", "lead")
HEADROOM = 2.0  # the noise was measured on prompts, not on the many tokens that follow them


def other_text(first: xr.Dataset, second: xr.Dataset, noise: float) -> tuple[int, str] | None:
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
