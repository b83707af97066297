"""The hash by which prompts, settings and seeds are named."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """A short hash of JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def prompt_rng(seed: int, prompt_id: object) -> np.random.Generator:
    """A prompt's own random numbers, which do not depend on the other prompts or on their order."""
    return np.random.default_rng([seed, int(digest(prompt_id), 16)])
