"""Simulated results, whose prompts are populations with a known truth."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

import tl_trajectory as tlt
from tl_trajectory.results.schema import objects

Noise = Callable[..., np.ndarray]
LABELS = objects("ABCD")
N_LAYERS = 6


def noise_of(shape: str, seed: int = 0) -> Noise:
    """Draws of mean 0 and variance 1: Gaussian, or log-normal with a skewness of 6.2."""
    rng = np.random.default_rng(seed)
    if shape == "Gaussian":
        return lambda *size: rng.normal(size=size)
    return lambda *size: (rng.lognormal(size=size) - np.e**0.5) / (np.e**2 - np.e) ** 0.5


def result(kind: str, n: int, variables: dict[str, Any], coords: dict[str, Any], **attrs: Any) -> xr.Dataset:
    settings = {
        "model": "simulated",
        "n_layers": N_LAYERS,
        "noise": 0.0,
        "seed": 0,
        "dtype": "float32",
        "metric": "margin",
    }
    return xr.Dataset(variables, {"prompt": objects(map(str, range(n))), **coords}, {"kind": kind, **settings, **attrs})


def run(noise: Noise, n: int, signal: float = 1.0, coherence: float = 0.3) -> xr.Dataset:
    """Scores are stationary noise, and a lead of the answer that grows with `signal`. Each `group` has centroids."""
    answer = np.arange(n) % 4
    growth = signal * np.linspace(0, 2, 2 * N_LAYERS + 1)[:, None] * (answer[:, None, None] == np.arange(4))
    points = noise(n, 2 * N_LAYERS + 1, 4) + growth * (1 + 0.5 * noise(n, 1, 1))
    group = np.arange(n) // 4 % 2
    width = 48
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=width) + rng.normal(size=(N_LAYERS, width)) + rng.normal(size=(2, N_LAYERS, width))
    centroids *= coherence / (1 - coherence**2) ** 0.5 / 3**0.5
    lengths = 1 + 0.5 * noise(n, N_LAYERS, 1).clip(-1.5)
    updates = (centroids[group] + noise(n, N_LAYERS, width)) * lengths
    by_layer = ("prompt", "layer")
    variables = {
        "embedding_score": (("prompt", "option"), points[:, 0]),
        "stage_score": ((*by_layer, "stage", "option"), points[:, 1::2, None]),
        "score": ((*by_layer, "option"), points[:, 2::2]),
        "option_rank": (("prompt", "option"), np.tile(np.arange(4), (n, 1))),
        "answer": ("prompt", LABELS[answer]),
        "prediction": ("prompt", LABELS[points[:, -1].argmax(1)]),
        "correct": ("prompt", points[:, -1].argmax(1) == answer),
        "tied": ("prompt", np.zeros(n, bool)),
        "final_lead": ("prompt", np.ones(n)),
        "state": ((*by_layer, "axis"), updates.cumsum(1).astype(np.float32)),
        "mean_logit": (by_layer, np.zeros((n, N_LAYERS))),
        "kl": (by_layer, 3 + noise(n, N_LAYERS) + 0.3 * group[:, None] * np.arange(N_LAYERS)),
        "basis": ("prompt", objects(["simulated"] * n)),
        "prompt_hash": ("prompt", objects(map(str, range(n)))),
        "group": ("prompt", group),
    }
    coords = {"layer": np.arange(N_LAYERS), "option": LABELS, "stage": objects(["attention"])}
    attrs = {"option_tokens": json.dumps(dict.fromkeys(LABELS, ())), "competitor": "strongest", "metadata": ["group"]}
    attrs |= {
        "vocabulary_size": width,
        "centered_weights": 0,
        "template": "",
        "edits": "[]",
        "user_hooks": "",
        "skipped_layers": "[]",
    }
    return tlt.margins(result("run", n, variables, coords, **attrs))


def comparison(noise: Noise, n: int) -> xr.Dataset:
    """A small edit, which loses a few answers in a hundred."""
    before = run(noise, n)
    score = before["score"] + 0.25 * noise(*before["score"].shape) - 0.1 * (before["option"] == before["answer"])
    prediction = LABELS[score.values[:, -1].argmax(1)]
    after = before.assign(score=score, prediction=("prompt", prediction), correct=before["answer"] == prediction)
    return tlt.compare(before, tlt.margins(after))


def skip_sweep(noise: Noise, n: int) -> xr.Dataset:
    windows = np.arange(8)
    lead = np.abs(1 + noise(n))
    shift = -(noise(n, 1) + noise(n, 8) + 0.15 * windows)
    flipped = lead[:, None] + shift < 0
    by_window = ("prompt", "window")
    variables = {
        "choice_margin": ("prompt", lead),
        "correct": ("prompt", lead > 0.5),
        "flipped": (by_window, flipped),
        "choice_shift": (by_window, shift),
        "skipped_correct": (by_window, (lead[:, None] > 0.5) & ~flipped),
        "kl": (by_window, 4 + noise(n, 8)),
        "fragile": ("window", windows == 7),
        "critical": ("window", windows == 0),
        "random": ("window", windows % 2 == 1),
        "window_rotation": ("window", windows + 3.0 * (windows % 3)),
        "window_update_size": ("window", 1.0 + windows % 2),
    }
    return result("skip_sweep", n, variables, {"window": windows}, width=1)


def span_effects(noise: Noise, n: int) -> xr.Dataset:
    roles = objects(["correct_option", "competitor", "other_option", "other_option"])
    names = ("effect", "centered_effect", "option_drop")
    variables = {name: (("prompt", "span"), noise(n, 1) + noise(n, 4) + np.arange(4)) for name in names}
    variables |= {"span_role": (("prompt", "span"), np.tile(roles, (n, 1))), "answer": ("prompt", LABELS[[0] * n])}
    return result("span_effects", n, variables, {"span": LABELS}, threshold=0.05)


def order_control(noise: Noise, n: int) -> xr.Dataset:
    choice = (noise(n, 4, 4) + 3 * noise(n, 1, 4)).argmax(-1)
    leading = (noise(n, 4, N_LAYERS, 4) + np.arange(4) / 2).argmax(-1)
    variables = {
        "choice": (("prompt", "rotation"), LABELS[choice]),
        "regime": (("prompt", "rotation"), LABELS[choice // 3]),
        "lead_share": (("prompt", "layer", "option"), np.eye(4)[leading].mean(1)),
    }
    return result("order_control", n, variables, {"rotation": range(4), "layer": range(N_LAYERS), "option": LABELS})


def patch_sweep(noise: Noise, n: int) -> xr.Dataset:
    gap = 4 + noise(n)
    shift = gap[:, None] * np.array([0, 0, 0.1, -0.1, 0.3, 0.8]) + noise(n, N_LAYERS)
    variables = {
        "shift": (("prompt", "layer"), shift),
        "source_margin": ("prompt", gap),
        "final_margin": ("prompt", 0 * gap),
    }
    return result("patch_sweep", n, variables, {"layer": range(N_LAYERS)})


def substitution_sweep(noise: Noise, n: int) -> xr.Dataset:
    """Half of the sources are controls. A shift has parts of the target, of the source and of the pair."""
    n = min(n, 400)
    is_same = np.arange(n)[:, None] % 2 == np.arange(n) % 2
    is_control = np.arange(n) >= n // 2
    pair = np.where(is_control, np.where(is_same, "control", ""), np.where(is_same, "same_answer", "other_answer"))
    lead = noise(1, n)
    live = 0.5 * is_same + noise(n, 1) + lead + noise(1, n) + noise(n, n)
    cells = {
        "live_shift": live,
        "replay_shift": 0.5 * live + noise(n, 1) + noise(1, n),
        "frozen_shift": live + 0.3 * (noise(n, 1) + noise(1, n) + noise(n, n)),
        "source_lead": 5 + lead,
    }
    variables = {name: (("prompt", "source"), np.where(pair != "", values, np.nan)) for name, values in cells.items()}
    variables |= {"pair": (("prompt", "source"), pair.astype(object)), "letter_free_shift": ("prompt", noise(n))}
    return result("substitution_sweep", n, variables, {"source": np.arange(n)})


def circuit(noise: Noise, n: int) -> xr.Dataset:
    """Two circuits, which keep about half and nearly all of each prompt's own gap."""
    gap = 3 + noise(n, 1)
    empty = noise(n, 1)
    shares = {"circuit_metric": [0.5, 0.95], "complement_metric": [0.3, 0.05], "random_metric": [0, 0.02]}
    variables: dict[str, Any] = {
        "final_metric": ("prompt", (empty + gap)[:, 0]),
        "empty_metric": ("prompt", empty[:, 0]),
    }
    for name, share in shares.items():
        variables[name] = (("prompt", "size"), empty + gap * share + 0.5 * noise(n, 2))
    variables |= {
        f"mean_shift{end}": ("edge", [np.nan]) for end in ("", "_low", "_high")
    }  # the search is not simulated
    return result("circuit", n, variables, {"size": [50, 100]}, chosen_size=100)


MAKERS = (circuit, run, comparison, skip_sweep, span_effects, order_control, patch_sweep, substitution_sweep)


def simulated(shape: str, n: int = 4000) -> dict[str, xr.Dataset]:
    """A population of every kind."""
    return {make.__name__: make(noise_of(shape), n) for make in MAKERS}
