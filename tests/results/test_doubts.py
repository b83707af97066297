"""All that is warned of while a result is made is in its `doubts`, its summary and its report."""

import html
import json
import warnings

import pytest

import tl_trajectory as tlt

LONG = tlt.Prompt("Mary " * 30 + "is", ["yes", "no"], "yes", id="long")
SHORT = [tlt.Prompt(f"{i} Mary is", ["yes", "no"], "yes", id=f"p{i}") for i in range(4)]
CUT = dict(max_tokens=20, too_long="skip")
CALLS = {
    "a prompt is left out": lambda model, **out: tlt.trace(model, [*SHORT, LONG], **CUT, **out),
    "in a sweep": lambda model, **out: tlt.skip_sweep(model, [*SHORT, LONG], 1, **CUT, **out),
    "in written text": lambda model, **out: tlt.generate(model, [*SHORT, LONG], max_new_tokens=2, **CUT, **out),
    "a source equals its prompt": lambda model, **out: tlt.patch_sweep(model, SHORT, "mlp", sources=SHORT[0], **out),
    "a field is renamed": lambda model, **out: tlt.trace(model, tlt.Prompt("Mary is", meta={"margin": 1}), **out),
}


def with_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(own.message) for own in caught if own.category is tlt.TrajectoryWarning]


@pytest.mark.parametrize("case", CALLS)
def test_every_warning_is_kept_stored_and_summarised(model, tmp_path, case):
    result, said = with_warnings(lambda: CALLS[case](model, out=tmp_path))
    assert said
    for own in (result, tlt.load(tmp_path)):
        assert set(said) <= set(json.loads(own.attrs["doubts"]))
        summarised = tlt.summary(own).attrs["warnings"]
        assert [sum(doubt in note for note in summarised) for doubt in said] == [1] * len(said)


def test_a_doubt_passes_to_a_comparison_and_its_report(model, tmp_path):
    run = tlt.trace(model, SHORT, keep=())
    skipped = tlt.trace(model, SHORT, keep=(), edits=tlt.SkipBlocks([3]))
    comparison, (said,) = with_warnings(lambda: tlt.compare(run, skipped))
    tlt.report(comparison, tmp_path / "page.html")
    assert "tail is skipped" in said
    assert said in html.unescape((tmp_path / "page.html").read_text())


def test_a_warning_of_another_call_is_not_kept(model):
    tlt.trace(model, [*SHORT, LONG], **CUT)
    assert "lasting_doubts" not in tlt.trace(model, SHORT).attrs
