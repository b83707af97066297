import numpy as np
import populations
import pytest
from oracle import close
from sklearn.metrics import roc_auc_score

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def simulated():
    return populations.run(populations.noise_of("Gaussian"), 200)


def test_against_a_literal_calculation(simulated):
    exits = tlt.early_exit(simulated, tail=2).sel(layer=3)
    score = simulated.score.values
    choice, ordered = score.argmax(-1), np.sort(score)
    lead = ordered[..., -1] - ordered[..., -2]
    is_right = choice[:, 3] == np.arange(200) % 4
    steadiness = np.minimum(lead[:, 3], np.where(choice[:, 2] == choice[:, 3], lead[:, 2], -lead[:, 2]))
    assert (exits.accuracy, exits.agreement) == (is_right.mean(), (choice[:, 3] == choice[:, -1]).mean())
    close(exits.saved_share, 2 / 6)
    close([exits.lead_auc, exits.steadiness_auc], [roc_auc_score(is_right, own) for own in (lead[:, 3], steadiness)])
    close(exits.risk.sel(predictor="lead", coverage=0.3), 1 - is_right[np.argsort(-lead[:, 3])[:60]].mean())
    assert exits.covered.sel(predictor="layers_held", coverage=0.9) == 1  # all that have led for one layer tie


def test_no_predictor_sees_the_gold_or_a_later_layer(simulated):
    exits = tlt.early_exit(simulated)
    other_gold = tlt.margins(simulated.assign(answer=simulated.answer.roll(prompt=1)))
    assert tlt.early_exit(other_gold).confidence.equals(exits.confidence)
    other_end = tlt.margins(simulated.assign(score=simulated.score.where(simulated.layer < 4, -simulated.score)))
    assert tlt.early_exit(other_end).confidence[:, :4].equals(exits.confidence[:, :4])
    assert "gold" in tlt.summary(tlt.stability(simulated)).attrs["caveats"][0]


def test_open_answers_need_the_vocabulary(model):
    facts = [tlt.Prompt(text, answer="Mary") for text in ("Who is", "the cat")]
    with pytest.raises(tlt.TrajectoryError, match='keep="vocabulary"'):
        tlt.early_exit(tlt.trace(model, facts))
    run = tlt.trace(model, ["Who is", "the cat"], keep="vocabulary")
    exits = tlt.early_exit(run)
    close(exits.agreement, (run.top_token[..., 0] == run.final_token).mean("prompt"))
    close(exits.confidence.sel(predictor="lead")[:, -1], run.final_lead)
