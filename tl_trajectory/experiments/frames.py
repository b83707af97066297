"""The frame of a result: its prompts and provenance, which are known before the model runs."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from ..errors import listing, warn
from ..models.origins import origin_of
from ..results.provenance import provenance
from ..results.schema import RESERVED, RESERVED_FOR_TEXTS, Variables, by_label, labels_of, prompt_frame, with_variables
from ..results.setups import with_setup
from .session import Session

MANY_LABELS = 100


def frame_of(
    session: Session, kind: str, reserved: Iterable[str] = (), *, with_metadata: bool = True, **settings: Any
) -> xr.Dataset:
    """`reserved` names the result's own variables, and `settings` its own attributes."""
    has_texts = session.scorer.answers != "token" or any(prompt.choices for prompt in session.prompts)
    taken = RESERVED.union(reserved, RESERVED_FOR_TEXTS if has_texts else ())
    attrs = provenance(kind, **_model_attrs(session), **_work_attrs(session), **settings)
    frame = with_setup(prompt_frame(session.prompts, attrs, taken, with_metadata))
    if frame.sizes.get("option", 0) > max(MANY_LABELS, 4 * session.scorer.width):
        warn(
            f"The prompts have {frame.sizes['option']} different options, and a result has a column for each, "
            "nearly all NaN. Pass [prompt.compact() for prompt in prompts] (--compact), whose size is linear."
        )
    counts = {
        "n_tokens": session.lengths(),
        "n_cut": [encoded.n_cut for encoded in session.encoded],
        "position": [encoded.position for encoded in session.encoded],
    }
    frame = with_variables(frame, {name: (("prompt",), np.array(values, np.int32)) for name, values in counts.items()})
    return with_variables(frame, _choices(session, frame))


def _model_attrs(session: Session) -> dict[str, Any]:
    net = session.net
    attrs = {
        "model": net.name,
        "revision": origin_of(net.model).revision or "",
        "weights": net.fingerprint,
        "dtype": str(net.dtype).removeprefix("torch."),
        "weight_processing": net.weight_processing,
        "stack": net.stack,
        "n_layers": net.n_layers,
        "lens": session.scorer.lens.name,
    }
    if set(session.scene.wiring.mixers) - {"attention"}:
        attrs["mixers"] = json.dumps(session.scene.wiring.mixers)
    if session.settings.out or session.settings.workers:
        attrs["weights_checksum"] = net.checksum
    return attrs


def _work_attrs(session: Session) -> dict[str, Any]:
    tokens = hashlib.sha256()
    for encoded in session.encoded:
        tokens.update(encoded.ids.tobytes() + b"\xff")
        for answer in encoded.continuations:
            tokens.update(answer.ids[len(encoded.ids) :].tobytes() + repr(answer.targets).encode())
    labels: dict[str, list[int]] = {label: [] for prompt in session.prompts for label in labels_of(prompt)}
    attrs = {
        "competitor": "strongest",
        "option_tokens": json.dumps(labels | dict(session.scorer.groups)),
        "tokenization": json.dumps(session.settings.record(), default=_plain),
        "tokens": tokens.hexdigest()[:16],
        "template": "; ".join(dict.fromkeys(repr(prompt.template) for prompt in session.prompts if prompt.template)),
        "edits": json.dumps([repr(edit) for edit in session.edits]),
        "skipped_layers": json.dumps(sorted(session.plan.skipped)),
        "user_hooks": ", ".join(session.user_hooks),
        "left_out": json.dumps(session.left_out),
        "layout": session.runner.layout,
        "layout_reason": session.runner.reason,
        "device": str(session.net.device),
        "noise": session.noise,
    }
    if sources := dict.fromkeys(prompt.data for prompt in session.prompts if prompt.data):
        attrs["data"] = listing(sources) + ("" if all(prompt.data for prompt in session.prompts) else ", and others")
    if session.scorer.answers != "token":
        attrs["answers"] = session.scorer.answers
    if given := session.settings.option_tokens:
        attrs["given_option_tokens"] = json.dumps(
            {label: session.scorer.groups[label] for label in given}, sort_keys=True
        )
    attrs["has_chat_template"] = int(bool(getattr(session.scene.encoder.tokenizer, "chat_template", None)))
    if (chat := session.scene.encoder.chat) is not None and chat.date:
        attrs["chat_date"] = chat.date
    return attrs


def _choices(session: Session, frame: xr.Dataset) -> Variables:
    """The texts behind the labels, and the lengths of whole ones."""
    if not any(prompt.choices for prompt in session.prompts):
        return {}
    shape = (len(session.prompts), session.scorer.width)
    texts = np.full(shape, "", object)
    n_tokens, n_characters = np.zeros((2, *shape), np.int32)
    for row, encoded in enumerate(session.encoded):
        choices = encoded.prompt.choices or encoded.prompt.options
        texts[row, : len(choices)] = choices
        n_tokens[row, : len(encoded.continuations)] = [len(answer.targets) for answer in encoded.continuations]
        n_characters[row, : len(choices)] = [len(encoded.prompt.ending or choice) for choice in choices]
    rank = frame["option_rank"].values
    dims = ("prompt", "option")
    variables: Variables = {"choice_text": (dims, by_label(texts, rank, ""))}
    if session.scorer.answers == "whole":
        variables["choice_tokens"] = (dims, by_label(n_tokens, rank, 0))
        variables["choice_characters"] = (dims, by_label(n_characters, rank, 0))
    return variables


def _plain(value: object) -> object:
    """A NumPy number as Python's; any other value that JSON lacks as its text."""
    return value.item() if isinstance(value, np.generic) else repr(value)
