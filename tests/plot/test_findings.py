"""Every number of a result's findings is in its tables, with the same sign."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tl_trajectory as tlt
from tl_trajectory.analysis.catalog import kinds, restated
from tl_trajectory.analysis.reporting.conclusions import account_of
from tl_trajectory.analysis.reporting.summary import tables
from tl_trajectory.results.kind import Kind
from tl_trajectory.stats.intervals import mean_spread

pytestmark = pytest.mark.filterwarnings("ignore")
# What a sentence may hold besides its findings: names, counts of rows, and the level of a test.
NO_ESTIMATE = re.compile(r"(head|neuron|kv) \d+\.\d+|dose -?[\d.]+|max_cost=[\d.]+|at 0.1%")


@pytest.fixture(scope="module")
def results(model, load, questions, studied):
    few = studied["prompts"][:6]
    margins = {"early": [-1, 1, 1, 1], "late": [-1, -1, -1, 1], "never": [-1, -1, -1, -1], "faint": [0, 0, 0, 0.1]}
    rows = [(name, layer, margin, 0.5, -0.25) for name, path in margins.items() for layer, margin in enumerate(path)]
    plain, skipped = (
        tlt.score_texts(tlt.generate(model, few, max_new_tokens=2, edits=edits), length=lambda text, prompt: len(text))
        for edits in ((), tlt.SkipBlocks([1]))
    )
    routed = tlt.trace(load("olmoe"), few, keep="experts")
    reviews = tlt.trace(model, tlt.sample_prompts("reviews"))
    return [
        *(result for name, result in studied.items() if name not in ("prompts", "sources")),
        tlt.from_table(pd.DataFrame(rows, columns=["prompt", "layer", "margin", "attention", "mlp"])),
        tlt.trace_steps(model, questions[:3], ["One. Two."] * 3),
        tlt.compare(studied["run"], studied["steered"]),
        tlt.sweep(model, few, {"first": tlt.Ablate("mlp", 1), "second": tlt.Ablate("mlp", 2)}),
        tlt.edge_sweep(model, few, sources="zeros", audit=0),
        tlt.skip_sweep(model, few, 1),
        tlt.span_effects(model, questions),
        tlt.order_control(model, questions),
        tlt.early_exit(studied["run"]),
        tlt.decompose(tlt.trace(model, few, keep="heads"), "heads"),
        *(tlt.decompose(routed, method) for method in ("experts", "routing")),
        tlt.similarity(reviews, by="sentiment", permutations=20),
        tlt.probe(reviews, "sentiment", k=[1, 2], seeds=[0]),
        tlt.replay(studied["run"], "mlp", [1], targets=studied["run"].prompt),
        tlt.substitution_sweep(model, "mlp", [1], targets=questions[:4], sources=questions[4:]),
        tlt.fit_lens(model, few).fit,
        plain,
        tlt.compare(plain, skipped),
    ]


def test_every_number_of_the_findings_is_in_a_table(results):
    told = {name for name, kind in kinds().items() if kind.tell is not Kind("silent").tell}
    assert {result.attrs["kind"] for result in results} == told | {"run"}
    for result in results:
        tabled = tables(restated(result)) if isinstance(result, xr.Dataset) else {"summary": tlt.summary(result)}
        account = account_of(result, tabled["summary"].iloc[0] if result.attrs["kind"] == "run" else None)
        text = " ".join(account.sentences)
        assert account.findings, result.attrs["kind"]
        for finding in account.findings:
            columns = [finding.quantity + end for end in ("", "_low", "_high")]
            rows = np.vstack([own.reindex(columns=columns) for own in tabled.values() if finding.quantity in own])
            assert np.isclose(rows.astype(float), finding.estimate, 0, 0, equal_nan=True).all(1).any(), finding
            assert str(finding) in text and finding.count.n > 0
        for shown in sorted(map(str, account.findings), key=len, reverse=True):
            text = text.replace(shown, "") if len(shown) > 2 else text
        assert not re.search(r"[+-]\d|\d\.\d|\d%", NO_ESTIMATE.sub("", text)), text


def test_a_test_from_a_stored_interval_is_that_of_the_prompts(studied):
    """Skewed shifts, whose means straddle the corrected level."""
    heads = studied["heads"]
    skewed = np.random.default_rng(1).exponential(1, heads["shift"].shape) - 1
    verdicts = []
    for offset in np.linspace(-1.2, 1.2, 13):
        grid = heads.assign(shift=heads["shift"].copy(data=skewed + offset))
        for finding in account_of(grid).findings:
            layer, head = map(int, re.findall(r"\d+", finding.subject))
            mean, spread = mean_spread(skewed[:, layer, head] + offset)
            assert finding.is_clear == (spread.p_value(mean) < 0.001 / skewed[0].size)
            verdicts.append(finding.is_clear)
    assert any(verdicts) and not all(verdicts)


def test_a_better_source_turns_the_sign_of_support(studied):
    heads = studied["heads"]
    assert account_of(heads).sentences[0].startswith("What supports the answer most: head 1.0, -2.50")
    restoring = heads.assign(shift=-heads["shift"], source_margin=heads.final_margin + 4.3)
    assert (
        account_of(restoring).sentences[0].startswith("What supports the answer in the sources most: head 1.0, +2.50")
    )
