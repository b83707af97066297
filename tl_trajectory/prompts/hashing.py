"""The hash by which prompts, settings and seeds are named."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A short hash of JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]
