"""The typed view of provenance."""

import xarray as xr

from tl_trajectory.results.provenance import differences
from tl_trajectory.results.record import Record
from tl_trajectory.results.setups import settings_of


def test_an_attribute_is_decoded_or_has_its_default():
    record = Record(xr.Dataset(attrs={"skipped_layers": "[2, 3]", "noise": 0.5}))
    assert (record.skipped_layers, record.noise, record.answers, record.metric) == ([2, 3], 0.5, "token", "margin")


def test_an_undeclared_attribute_is_a_setting_and_a_note_is_none():
    assert settings_of({"new": 1, "noise": 0.5, "device": "cpu", "edits": "[]"}) == {"new": 1, "edits": "[]"}
    assert differences({"new": 1, "noise": 0.5, "seed": 1}, {"noise": 0.1}) == ["new: 1 against None"]
