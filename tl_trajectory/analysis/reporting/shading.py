"""The result of `describe_units`, which shows as shaded text."""

import html

import numpy as np
import xarray as xr

from ...results.kind import Kind
from ...results.schema import Array

UNITS = Kind(
    "units",
    method="Some neurons or features are watched while the model reads texts.",
    rows=("unit",),
    details=(("unit", "rank"),),
)


class Described(xr.Dataset):
    """A Dataset that a notebook shows as each unit's contexts."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        is_whole = {"token", "token_activation", "promoted", "suppressed", "firing_share"} <= self.data_vars.keys()
        if not (is_whole and self["token"].dims == ("unit", "rank", "offset")):
            return super()._repr_html_()
        return "".join(_section(self.isel(unit=number)) for number in range(self.sizes["unit"]))


def _section(unit: xr.Dataset) -> str:
    largest = float(np.nan_to_num(unit["token_activation"].values).max()) or 1.0
    contexts = zip(unit["token"].values, unit["token_activation"].values / largest, strict=True)
    lines = [
        f"<b>Unit {html.escape(unit['unit'].item())}</b> is above 0 at {float(unit['firing_share']):.1%} of tokens, "
        f"and peaks at {largest:.3g}."
    ]
    lines += [
        f"{verb}: {html.escape(' '.join(map(repr, unit[name].values)))}"
        for verb, name in (("Promotes", "promoted"), ("Suppresses", "suppressed"))
    ]
    lines += [_shaded(tokens, shares) for tokens, shares in contexts if any(tokens)]
    return f"<p>{'<br>'.join(lines)}</p>"


def _shaded(tokens: Array, shares: Array) -> str:
    marked = '<span style="background:rgba(230,159,0,{:.2f})">{}</span>'
    opacities = np.nan_to_num(shares).clip(0, 1)
    return "".join(
        marked.format(own, html.escape(token.replace("\n", "↵"))) for token, own in zip(tokens, opacities, strict=True)
    )
