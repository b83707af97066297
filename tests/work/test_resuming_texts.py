"""A folder of completions is checked by whole texts, and rounding is not taken for other work."""

import numpy as np
import pytest
import torch

import tl_trajectory as tlt
from tl_trajectory.engine.sampling import Sampling

PROMPTS = [f"Is {number} odd?" for number in range(8)]
N_PROMPT_TOKENS = 10
N = 4


def hook_from(position, factor):
    """Scales an MLP from a position on, by a factor that may change behind the fingerprint's back."""
    settings = torch.nn.Module()
    settings.register_buffer("factor", torch.tensor(factor))

    def scale(x, hook):
        x[:, position:] *= settings.factor

    return tlt.Hook("blocks.1.hook_mlp_out", scale), settings


@pytest.mark.parametrize(
    ("temperature", "position", "factor"), [(0, N_PROMPT_TOKENS, -1.0), (1, N_PROMPT_TOKENS + N - 2, 1.1)]
)
def test_a_changed_hook_on_new_tokens_is_refused(model, tmp_path, temperature, position, factor):
    assert tlt.tokenize(model, PROMPTS).ids.shape[1] == N_PROMPT_TOKENS
    hook, settings = hook_from(position, 1.0)
    arguments = dict(edits=hook, max_new_tokens=N, temperature=temperature, out=tmp_path)
    stored = tlt.generate(model, PROMPTS, **arguments)
    assert tlt.generate(model, PROMPTS, **arguments).completion.equals(stored.completion)
    settings.factor.fill_(factor)
    with pytest.raises(tlt.TrajectoryError, match=r"holds other work.* the text of prompt"):
        tlt.generate(model, PROMPTS, **arguments)


def test_chains_are_refused_after_a_change_to_a_hook_on_their_tokens(model, questions, tmp_path):
    hook, settings = hook_from(tlt.tokenize(model, questions[0]).ids.shape[1], 1.0)
    arguments = dict(edits=hook, write_edited=True, max_new_tokens=N + 2, out=tmp_path)
    tlt.trace_steps(model, questions[0], **arguments)
    settings.factor.fill_(-1)
    with pytest.raises(tlt.TrajectoryError, match=r"chains holds other work.* the text of prompt"):
        tlt.trace_steps(model, questions[0], **arguments)


def test_parts_under_different_hooks_on_new_tokens_are_not_merged(model, tmp_path):
    hook, settings = hook_from(N_PROMPT_TOKENS, 1.0)
    parts = [tmp_path / "0", tmp_path / "1"]
    for number, part in enumerate(parts):
        settings.factor.fill_((-1) ** number)
        tlt.generate(model, PROMPTS, edits=hook, max_new_tokens=N, out=part, shard=(number, 2))
    with pytest.raises(tlt.TrajectoryError, match=r"different work: the text of prompt"):
        tlt.merge(parts, out=tmp_path / "whole")


def test_a_tie_that_rounding_decides_otherwise_is_the_same_work(model, tmp_path, monkeypatch):
    real = Sampling.choose

    def rounding(error):
        def choose(self, log_p, streams):
            top = log_p.topk(2)
            return real(self, log_p.scatter(1, top.indices[:, 1:], top.values[:, :1] + error), streams)

        return choose

    monkeypatch.setattr(Sampling, "choose", rounding(-1e-5))
    stored = tlt.generate(model, PROMPTS, max_new_tokens=N, out=tmp_path)
    monkeypatch.setattr(Sampling, "choose", rounding(1e-5))
    assert (tlt.generate(model, PROMPTS, max_new_tokens=N).completion != stored.completion).all()
    assert tlt.generate(model, PROMPTS, max_new_tokens=N, out=tmp_path).completion.equals(stored.completion)


def test_a_draw_that_hangs_on_the_limit_of_top_p_has_no_lead():
    log_p = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(200, -1)

    def drawn(top_p):
        streams = [np.random.default_rng(number) for number in range(len(log_p))]
        return Sampling(1, top_p, rounding=0.01).choose(log_p, streams)

    (fewer, leads), (more, other_leads) = drawn(0.7999), drawn(0.8001)
    assert 10 < (fewer != more).sum() < 60
    assert (leads == 0).tolist() == (other_leads == 0).tolist() == (fewer != more).tolist()


def test_samples_resume_only_under_their_own_settings(model, tmp_path):
    arguments = dict(n=2, temperature=1, top_p=0.9, stop="e", max_new_tokens=4, out=tmp_path)
    for part in range(2):
        tlt.generate(model, PROMPTS[:3], shard=(part, 2), **arguments)
    wanted = tlt.generate(model, PROMPTS[:3], **arguments | dict(out=None))
    assert tlt.generate(model, PROMPTS[:3], **arguments).completion.equals(wanted.completion)
    for change in (dict(stop="a"), dict(top_p=0.8), dict(n=3), dict(seed=1)):
        with pytest.raises(tlt.TrajectoryError, match="holds other work"):
            tlt.generate(model, PROMPTS[:3], **arguments | change)
