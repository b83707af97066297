import os
from functools import cache
from pathlib import Path

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

import tl_trajectory as tlt

matplotlib.use("Agg")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TL_TRAJECTORY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The folder of a tiny model, by family; a hub name as it is."""
    import tiny

    root = tmp_path_factory.mktemp("models")
    return cache(lambda family: family if "/" in family else tiny.build(family, root / family))


@pytest.fixture(scope="session")
def load(folder):
    return cache(lambda family: tlt.load_model(folder(family)))


@pytest.fixture(scope="session")
def model(load):
    return load("llama")


@pytest.fixture(scope="session")
def questions():
    """Short questions of unequal length, with two to four options and a shared opening."""
    texts = ["What is 1+1?", "Why?", "What is the sum of all?", "Is Mary John?", "What is 1+2?", "Who is the cat?"]
    template, choices = tlt.Template("Pick."), ["yes", "no", "both", "xy"]
    return [
        tlt.Prompt.multiple_choice(
            text, choices[: 4 - i % 3], i % 2, id=f"q{i}", meta={"kind": "ab"[i % 2]}, template=template
        )
        for i, text in enumerate(texts)
    ]


@pytest.fixture(scope="session")
def prompts():
    return tlt.sample_prompts(limit=40, stratify="subject", template=tlt.Template("Pick."))


@pytest.fixture(scope="session")
def run(model, prompts):
    return tlt.trace(model, prompts, keep=("states", "vocabulary"))


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    import manual

    return manual.build_stand_in(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def names(model, load, prompts, run, tmp_path, monkeypatch):
    """What the manual's examples take as given."""
    monkeypatch.chdir(tmp_path)
    find_circuit = tlt.find_circuit
    monkeypatch.setattr(tlt, "find_circuit", lambda *args, **kwargs: find_circuit(*args, **kwargs | {"n_batches": 2}))
    return {"tlt": tlt, "model": model, "mixture": load("olmoe"), "prompts": prompts, "run": run}


@pytest.fixture(scope="session")
def data():
    """Public datasets, which are not part of the repository."""
    path = Path(os.environ.get("TL_TRAJECTORY_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        pytest.skip("needs the public datasets: set TL_TRAJECTORY_DATA to their folder")
    return path
