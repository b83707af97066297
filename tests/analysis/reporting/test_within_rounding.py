"""What lies within a result's floor is no finding in any table, sentence or figure, and what lies beyond still is."""

import nulls
import numpy as np
import populations
import pytest

import tl_trajectory as tlt
from tl_trajectory.analysis.catalog import restated
from tl_trajectory.analysis.reporting.conclusions import account_of
from tl_trajectory.plot.report.choosers import chooser_data

FLOOR = 1e-4
TINY = 1e-5


def noise():
    return populations.noise_of("Gaussian")


def told(result):
    return " ".join(account_of(result).sentences)


def heads(real):
    """Rounding raises every cell's KL a little. Head 2.3 adds `real`."""
    grid = nulls.flat_map(noise(), 40).assign_attrs(rounding_floor=FLOOR, component="attention", receivers="")
    shift = TINY * (3 + grid["shift"]) + real * (grid["layer"] == 2) * (grid["head"] == 3)
    return (
        grid.assign(shift=shift)
        .rename(final_margin="final_metric", source_margin="source_metric")
        .assign_attrs(metric="kl")
    )


def test_a_map_names_and_leaves_unmarked_only_what_is_beyond_rounding():
    assert told(heads(0)).startswith("No cell moves the KL divergence by more than rounding can")
    one = heads(2 * FLOOR)
    assert told(one).count("head ") == 1 and "supports the model's output most: head 2.3" in told(one)
    assert len(tlt.plot.patch_map(one).collections[0].get_offsets()) == one["shift"][0].size - 1
    assert [bar.get_facecolor()[3] == 1 for bar in tlt.plot.top_cells(one, 3).patches] == [True, False, False]
    assert chooser_data(one)["doubtful"][:3] == [0, 1, 1]


@pytest.mark.parametrize(
    ("make", "shifts", "is_found"),
    [
        (populations.skip_sweep, ["choice_shift"], lambda result: result["is_clear"]),
        (populations.span_effects, ["centered_effect"], lambda result: result["role_p_value"] < 0.05),
        (populations.span_effects, ["option_drop"], lambda result: result["deleted_option_p_value"] < 0.05),
        (populations.substitution_sweep, ["live_shift"], lambda result: result["is_clear"]),
        (populations.substitution_sweep, ["live_shift", "frozen_shift"], lambda result: result["contrast_is_clear"]),
        (populations.substitution_sweep, ["live_shift"], lambda result: result["live_positive_share"] > 0.5),
    ],
)
def test_a_control_finds_nothing_within_rounding(make, shifts, is_found):
    result = make(noise(), 80)
    result = result.assign({name: TINY / 10 * (result[name] + 2) for name in shifts})
    result = result.assign(letter_free_shift=("prompt", np.zeros(80)))
    assert is_found(restated(result)).any()
    assert not is_found(restated(result.assign_attrs(rounding_floor=FLOOR))).any()
