"""A folder of completions is checked by whole texts, and rounding is not taken for other work."""

import pytest
import torch

import tl_trajectory as tlt
from tl_trajectory.engine.generation import Writer

PROMPTS = [f"Is {number} odd?" for number in range(8)]
N_PROMPT_TOKENS = 10
N = 8


def hook_from(position, factor):
    """Scales an MLP from a position on, by a factor that may change behind the fingerprint's back."""
    settings = torch.nn.Module()
    settings.register_buffer("factor", torch.tensor(factor))

    def scale(x, hook):
        x[:, position:] *= settings.factor

    return tlt.Hook("blocks.1.hook_mlp_out", scale), settings


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("position", "factor"), [(N_PROMPT_TOKENS, -1.0), (N_PROMPT_TOKENS + N - 2, 1.1)])
def test_a_changed_hook_on_new_tokens_is_refused(model, tmp_path, temperature, position, factor):
    assert tlt.tokenize(model, PROMPTS).ids.shape[1] == N_PROMPT_TOKENS
    hook, settings = hook_from(position, 1.0)
    arguments = dict(edits=hook, max_new_tokens=N, temperature=temperature, out=tmp_path)
    stored = tlt.generate(model, PROMPTS, **arguments)
    assert tlt.generate(model, PROMPTS, **arguments).completion.equals(stored.completion)
    settings.factor.fill_(factor)
    with pytest.raises(tlt.TrajectoryError, match=r"holds other work.* the text of prompt"):
        tlt.generate(model, PROMPTS, **arguments)


def test_parts_under_different_hooks_on_new_tokens_are_not_merged(model, tmp_path):
    hook, settings = hook_from(N_PROMPT_TOKENS, 1.0)
    parts = [tmp_path / "0", tmp_path / "1"]
    for number, part in enumerate(parts):
        settings.factor.fill_((-1) ** number)
        tlt.generate(model, PROMPTS, edits=hook, max_new_tokens=N, out=part, shard=(number, 2))
    with pytest.raises(tlt.TrajectoryError, match=r"different work: the text of prompt"):
        tlt.merge(parts, out=tmp_path / "whole")


def test_a_tie_that_rounding_decides_otherwise_is_the_same_work(model, tmp_path, monkeypatch):
    def rounding(error):
        def scores(self, log_p, generators):
            top = log_p.topk(2)
            return log_p.scatter(1, top.indices[:, 1:], top.values[:, :1] + error)

        return scores

    monkeypatch.setattr(Writer, "_scores", rounding(-1e-5))
    stored = tlt.generate(model, PROMPTS, max_new_tokens=N, out=tmp_path)
    monkeypatch.setattr(Writer, "_scores", rounding(1e-5))
    assert (tlt.generate(model, PROMPTS, max_new_tokens=N).completion != stored.completion).all()
    assert tlt.generate(model, PROMPTS, max_new_tokens=N, out=tmp_path).completion.equals(stored.completion)
