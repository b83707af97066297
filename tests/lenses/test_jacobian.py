"""The Jacobian lens equals TransformerLens's own readout."""

import pytest
import torch
from oracle import close
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

import tl_trajectory as tlt

PROMPT = tlt.Prompt("What is 1+1? It is", {"a": [40], "b": [41]}, "a")
TEXTS = ["Mary is the sum of all that John is, and more.", "What is 12+7? It is 19, or so they say."]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_its_scores_at_every_layer(load, family, tmp_path):
    model = load(family)
    lens = JacobianLens.fit(model, TEXTS, corpus="two sentences", show_progress=False)
    theirs = lens.readout(model, tlt.tokenize(model, PROMPT).ids, return_full_logits=True).lens_logits
    lens.save(str(tmp_path / "lens.pt"), dtype=torch.float32)
    for given in (lens, tmp_path / "lens.pt"):
        run = tlt.trace(model, PROMPT, lens=given)
        assert run.attrs["lens"].startswith("jacobian") and len(theirs) >= 3
        close(run.score[0, sorted(theirs)], [theirs[layer][-1, 40:42] for layer in sorted(theirs)])


def test_what_does_not_fit_is_named(model, tmp_path):
    with pytest.warns(tlt.TrajectoryWarning, match="no matrix for layer 0, 2"):
        tlt.trace(model, PROMPT, lens=JacobianLens({1: torch.eye(32)}, n_prompts=1, d_model=32), transfer=True)
    with pytest.raises(tlt.TrajectoryError, match="another model, other"):
        tlt.trace(
            model,
            PROMPT,
            lens=JacobianLens({1: torch.eye(32)}, n_prompts=1, d_model=32, metadata={"model_name": "other"}),
        )
    with pytest.raises(tlt.TrajectoryError, match="width 32"):
        tlt.trace(model, PROMPT, lens=JacobianLens({1: torch.eye(8)}, n_prompts=1, d_model=8))
    (tmp_path / "notes.txt").write_text("no lens")
    with pytest.raises(tlt.TrajectoryError, match="is no Jacobian lens"):
        tlt.trace(model, PROMPT, lens=tmp_path / "notes.txt")


@pytest.mark.parametrize(
    ("metadata", "cause"), [({}, "does not name"), ({"model_name": "llama", "model_revision": "abc"}, "revision abc")]
)
def test_a_lens_of_no_known_model_needs_transfer(model, metadata, cause, tmp_path):
    path = tmp_path / "lens.pt"
    JacobianLens(dict.fromkeys(range(3), torch.eye(32)), n_prompts=1, d_model=32, metadata=metadata).save(str(path))
    with pytest.raises(tlt.TrajectoryError, match=f"{cause}.*transfer=True"):
        tlt.trace(model, PROMPT, lens=path)
    run = tlt.trace(model, PROMPT, lens=path, transfer=True)
    assert cause in run.attrs["transfer"]
    close(run.score, tlt.trace(model, PROMPT).score)
