"""The frame of a result: its prompts and provenance, which are known before the model runs."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache, partial
from os.path import commonprefix
from typing import Any

import numpy as np
import xarray as xr

from ..errors import listing
from ..lenses.belonging import identity_of
from ..models.loading.origins import origin_of
from ..models.text.option_tokens import option_words
from ..prompts.prompt import Prompt
from ..results.provenance import provenance
from ..results.schema import Array, Variables, by_label, labels_of, objects, prompt_frame, with_variables
from ..results.setups import with_setup
from ..results.variables import FED_TEXT, RESERVED, RESERVED_FOR_TEXTS
from ..stats.independence import with_group_count
from .session import Session

BY_OPTION = ("prompt", "option")


def frame_of(session: Session, kind: str, reserved: Iterable[str] = (), **settings: object) -> xr.Dataset:
    """`reserved` names the result's own variables, and `settings` its own attributes."""
    has_texts = session.scorer.answers != "token" or any(map(_has_texts, session.prompts))
    sets = _word_sets(session)
    fed = [] if settings.get("rows") == "tokens" else _fed_texts(session)
    optional = ["option_words"] * (sets is not None) + [FED_TEXT] * any(fed)
    taken = RESERVED.union(reserved, RESERVED_FOR_TEXTS if has_texts else (), optional)
    attrs = provenance(kind, None, **_model_attrs(session) | _work_attrs(session) | settings)
    if session.settings.groups is not None:
        attrs["groups"] = session.settings.groups
    frame = with_group_count(with_setup(prompt_frame(session.prompts, attrs, taken)))
    counts = {
        "n_tokens": session.lengths(),
        "n_cut": [encoded.n_cut for encoded in session.encoded],
        "position": [encoded.position for encoded in session.encoded],
    }
    frame = with_variables(frame, {name: (("prompt",), np.array(values, np.int32)) for name, values in counts.items()})
    if any(fed):
        frame = with_variables(frame, {FED_TEXT: (("prompt",), objects(fed))})
    if sets is not None:
        frame = with_variables(frame, {"option_words": (BY_OPTION, by_label(sets, frame["option_rank"].values, ""))})
    return with_variables(frame, _choices(session, frame))


def _fed_texts(session: Session) -> list[str]:
    """What the model read, with ⟦ ⟧ around the decision token; "" where that is just the prompt's text."""
    settings = session.settings
    decode = partial(session.scope.encoder.tokenizer.decode, clean_up_tokenization_spaces=False)
    texts = []
    for prompt, encoded in zip(session.prompts, session.encoded, strict=True):
        is_changed = encoded.n_cut or encoded.prompt.text != prompt.text
        if not (is_changed or settings.chat or prompt.ending or settings.position is not None):
            texts.append("")
            continue
        text = decode(encoded.ids)
        if not session.net.single_step:
            # A token may hold only a part of a character, so the mark goes where the decoded openings leave the text.
            openings = (decode(encoded.ids[: encoded.position + n]) for n in (0, 1))
            start, end = (len(commonprefix([text, opening])) for opening in openings)  # noqa: RUF071
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        texts.append(f"{text} ___ {prompt.ending}" if prompt.ending else text)
    return texts


def _model_attrs(session: Session) -> dict[str, Any]:
    net = session.net
    lens = session.scorer.lens
    attrs = {
        **identity_of(net),
        "revision": origin_of(net.model).revision or "",
        "weight_processing": net.weight_processing,
        "n_layers": net.n_layers,
        "lens": lens.name,
        **session.dictionary_attrs,
    }
    if others := session.scope.source_models.values():
        attrs["source_models"] = json.dumps([[other.net.name, other.net.fingerprint] for other in others])
    if lens.doubts:
        attrs["lens_doubts"] = json.dumps(lens.doubts)
    if transfer := f"{lens.transfer} {session.dictionary_attrs.get('transfer', '')}".strip():
        attrs["transfer"] = transfer
    if set(session.scope.wiring.mixers) - {"attention"}:
        attrs["mixers"] = json.dumps(session.scope.wiring.mixers)
    if session.settings.out or session.settings.workers:
        attrs["weights_checksum"] = net.checksum
    return attrs


def _work_attrs(session: Session) -> dict[str, Any]:
    tokens = hashlib.sha256()
    by_word: dict[str, set[int]] = {label: set() for prompt in session.prompts for label in labels_of(prompt)}
    for encoded, groups in zip(session.encoded, session.groups, strict=True):
        tokens.update(encoded.ids.tobytes() + b"\xff")
        if encoded.prompt.word_sets:
            tokens.update(repr(groups).encode())
        else:
            for word, group in zip(option_words(encoded.prompt), groups, strict=False):
                by_word.setdefault(word, set()).update(group)
        for answer in encoded.continuations:
            tokens.update(answer.ids[len(encoded.ids) :].tobytes() + repr(answer.targets).encode())
    attrs = {
        "competitor": "strongest",
        "option_tokens": json.dumps({word: sorted(group) for word, group in by_word.items()}),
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
    if (options := session.scope.encoder.options).one_each:
        attrs["given_option_tokens"] = json.dumps(options.given or "first", sort_keys=True)
    attrs["has_chat_template"] = int(bool(getattr(session.scope.encoder.tokenizer, "chat_template", None)))
    if (chat := session.scope.encoder.chat) is not None and chat.date:
        attrs["chat_date"] = chat.date
    return attrs


def _word_sets(session: Session) -> Array | None:
    """The members of each set as one text, in each prompt's own order; None if no option is a set."""
    if not any(prompt.word_sets for prompt in session.prompts):
        return None
    decode = cache(session.scope.encoder.tokenizer.decode)
    texts = np.full((len(session.prompts), session.scorer.width), "", object)
    for row, prompt in zip(texts, session.prompts, strict=True):
        for place, members in enumerate(prompt.word_sets):
            row[place] = ", ".join(word if isinstance(word, str) else f"{decode(word)}<{word}>" for word in members)
    return texts


def _lone_ids(prompt: Prompt) -> list[int]:
    """The token id of each option, if each is just one. Such an option is a word under a label, more than a set."""
    members = [member for members in prompt.word_sets for member in members]
    ids = [member for member in members if isinstance(member, int)]
    return ids if len(ids) == len(members) == len(prompt.options) else []


def _has_texts(prompt: Prompt) -> bool:
    return bool(prompt.choices or _lone_ids(prompt))


def _choices(session: Session, frame: xr.Dataset) -> Variables:
    """The texts behind the labels, and the lengths of whole ones."""
    if session.scorer.answers != "whole" and not any(map(_has_texts, session.prompts)):
        return {}
    shape = (len(session.prompts), session.scorer.width)
    decode = session.scope.encoder.tokenizer.decode
    texts = np.full(shape, "", object)
    n_tokens, n_characters = np.zeros((2, *shape), np.int32)
    for row, encoded in enumerate(session.encoded):
        choices = [decode([id]) for id in _lone_ids(encoded.prompt)] or option_words(encoded.prompt)
        texts[row, : len(choices)] = choices
        n_tokens[row, : len(encoded.continuations)] = [len(answer.targets) for answer in encoded.continuations]
        n_characters[row, : len(choices)] = [len(encoded.prompt.ending or choice) for choice in choices]
    rank = frame["option_rank"].values
    variables: Variables = {"choice_text": (BY_OPTION, by_label(texts, rank, ""))}
    if session.scorer.answers == "whole":
        variables["choice_tokens"] = (BY_OPTION, by_label(n_tokens, rank, 0))
        variables["choice_characters"] = (BY_OPTION, by_label(n_characters, rank, 0))
    return variables


def _plain(value: object) -> object:
    """A NumPy number as Python's; any other value that JSON lacks as its text."""
    return value.item() if isinstance(value, np.generic) else repr(value)
