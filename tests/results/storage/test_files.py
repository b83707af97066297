import csv
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tl_trajectory as tlt
from tl_trajectory.results.schema import column, with_variables
from tl_trajectory.results.storage.outputs import as_csv

FIXTURES = Path(__file__).parents[2] / "fixtures"
text = st.text(st.characters(), max_size=8)
value = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | text,
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(text, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=120)
@given(
    st.dictionaries(text, st.lists(value, min_size=2, max_size=2) | st.tuples(text, text), max_size=3),
    st.dictionaries(text, value, max_size=2),
)
@example({"a/b": ["", "x" * 2_000_000], "n": ["\0", "\ud800"], "m": ["a", None], "tlt_attrs": [1, 2]}, {"none": None})
def test_anything_comes_back_as_it_was(tmp_path_factory, fields, attrs):
    variables = {name: (("row",), column(values)) for name, values in fields.items()}
    result = with_variables(xr.Dataset(attrs={**attrs, "format_version": 3}), variables)
    found = tlt.load(tlt.save(result, tmp_path_factory.getbasetemp() / "any.nc", overwrite=True))
    assert repr(found.attrs) == repr(result.attrs)
    assert repr({name: found.variables[name].values.tolist() for name in found}) == repr(
        {k: list(v) for k, v in fields.items()}
    )


def test_every_kind_of_result(model, prompts, run, tmp_path):
    results = [
        run,
        run.isel(prompt=0),
        tlt.regimes(run),
        tlt.decompose(run),
        tlt.aggregate(run, by=["subject", "answer"]),
        tlt.similarity(run, by="subject", permutations=20),
        tlt.compare(run, run),
        tlt.span_effects(model, prompts[:3]),
    ]
    for i, result in enumerate(results):
        assert tlt.load(tlt.save(result, tmp_path / f"{i}.nc")).identical(result)
    assert tlt.load(tmp_path / "0.nc").text.dtype == object
    with xr.open_dataset(tmp_path / "0.nc", engine="h5netcdf") as other_tool:
        assert np.array_equal(other_tool.margin, run.margin) and other_tool.attrs["model"] == run.attrs["model"]


def test_metadata_keeps_its_values_and_never_hides_a_result(model, tmp_path):
    prompts = [tlt.Prompt("a", meta={"margin": 1, "x": "NA"}), tlt.Prompt("b", meta={"margin": "2"})]
    with pytest.warns(tlt.TrajectoryWarning, match="stored as 'meta_margin'"):
        run = tlt.load(tlt.save(tlt.trace(model, prompts), tmp_path / "run.nc"))
    assert run.meta_margin.values.tolist() == [1, "2"] and run.variables["x"].values.tolist() == ["NA", None]


def test_files_are_never_lost_or_misread(run, tmp_path):
    path = tlt.save(run, tmp_path / "run.nc")
    with pytest.raises(tlt.TrajectoryError, match="exists"):
        tlt.save(run, path)
    with pytest.raises(tlt.TrajectoryError, match="cannot be saved"):
        tlt.save(run.assign_attrs(code=print), path, overwrite=True)
    assert tlt.load(path).identical(run) and list(tmp_path.iterdir()) == [path]
    with h5py.File(path, "a") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(tlt.TrajectoryError, match="format version 4"):
        tlt.load(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(tlt.TrajectoryError, match="damaged"):
        tlt.load(path)


def test_version_1_opens_and_needs_no_torch():
    script = f"""
import sys, tl_trajectory as tlt
for name in ("run_v1.nc", "folder_v1"):
    run = tlt.load({str(FIXTURES)!r} + "/" + name)
    tlt.plot.contributions(tlt.decompose(run), by=tlt.regimes(run))
    numbers = run.margin.values[0, -1], tlt.aggregate(run).coherence.values[0, 1]
    print(run.text.values[1], run.topic.values.tolist(), *(number.round(3) for number in numbers))
print(tlt.load({str(FIXTURES)!r} + "/probe_v1.nc").weight.shape, "torch" in sys.modules)
"""
    found = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, encoding="utf-8"
    ).stdout
    assert found.splitlines() == [*["猫は魚ですか ['a', 'b', 'a'] -0.656 0.896"] * 2, "(2, 2, 33) False"]


def test_csv_cannot_start_a_formula(tmp_path):
    cells = ["=1+1", " +x", "-x", "@x", "\tx", "a\r=b"]
    (tmp_path / "t.csv").write_bytes(as_csv(pd.DataFrame({"=h": cells, "n": -1.5}, index=pd.Index(cells, name="i"))))
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [
        ["i", "'=h", "n"],
        *([shown, shown, "-1.5"] for shown in [*("'" + c for c in cells[:-1]), cells[-1]]),
    ]
