"""The attributes that results share, each with its type, default, role and encoding."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

import xarray as xr

Value = TypeVar("Value")
ITEM = "item"  # the metadata field whose prompts are one group, unless another is named


class Role(NamedTuple):
    """What an attribute takes part in.

    Attributes:
        is_setting: Whether each prompt's numbers depend on it, so that it is in their hash.
        compared: When it must agree between the parts of one piece of work.
    """

    is_setting: bool
    compared: Literal["always", "where both have it", "never"]


SETTING = Role(True, "always")
OPTIONAL_SETTING = Role(True, "where both have it")
FACT = Role(False, "always")
OPTIONAL_FACT = Role(False, "where both have it")
NOTE = Role(False, "never")


@dataclass
class Attribute(Generic[Value]):
    """One entry of `attrs`. It has the type of its default, and is stored as it is or as JSON text."""

    default: Value
    role: Role = SETTING
    is_json: bool = False

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, record: "Record", owner: type) -> Value:
        if self.name not in record.attrs:
            return self.default
        stored = record.attrs[self.name]
        return cast(Value, json.loads(stored) if self.is_json else stored)


class Record:
    """A typed view of a result's provenance, as in ``Record(run).noise``."""

    def __init__(self, result: xr.Dataset | xr.DataArray | Mapping[str, Any]) -> None:
        self.attrs: Mapping[Any, Any] = result.attrs if isinstance(result, xr.Dataset | xr.DataArray) else result

    # The model.
    weights_rounded = Attribute[Mapping[str, str]]({}, NOTE, is_json=True)
    noise = Attribute(0.0, NOTE)
    user_hooks = Attribute("")
    edits = Attribute[Sequence[str]]((), is_json=True)
    skipped_layers = Attribute[Sequence[int]]((), is_json=True)
    # The prompts.
    rows = Attribute[Literal["", "tokens", "steps"]]("")
    answers = Attribute[Literal["token", "whole", "open"]]("token")
    option_tokens = Attribute[Mapping[str, list[int]]]({}, FACT, is_json=True)
    tokenization = Attribute[Mapping[str, Any]]({}, is_json=True)
    chat_date = Attribute[str | None](None, OPTIONAL_SETTING)
    metadata = Attribute[Sequence[str]]((), FACT)
    groups = Attribute(ITEM, FACT)
    # What is measured.
    kind = Attribute("")
    metric = Attribute("margin")
    rounding_floor = Attribute(0.0, NOTE)
    target = Attribute("")
    scores = Attribute[Sequence[str]]((), is_json=True)
    vocabulary = Attribute[list[int] | None](None, is_json=True)
    sizes = Attribute[Mapping[str, int]]({}, OPTIONAL_FACT, is_json=True)
    graph = Attribute[Mapping[str, int]]({}, is_json=True)
    after = Attribute[Mapping[str, Any]]({}, FACT, is_json=True)
    # What was warned of.
    doubts = Attribute[Sequence[str]]((), NOTE, is_json=True)
    lasting_doubts = Attribute[Sequence[str]]((), NOTE, is_json=True)
    lens_doubts = Attribute[Sequence[str]]((), NOTE, is_json=True)
    transfer = Attribute("", NOTE)


# These need no default or decoding. Any other attribute is a setting, so a new one cannot be forgotten.
_PLAIN = {
    NOTE: """versions layout layout_reason device model revision format_version data has_chat_template chat_cue setup
        rejoined joined_with_space variance_explained n_groups steered n_texts""",
    FACT: """tokens template left_out shard unfinished keep top_tokens vocabulary_size centered_weights head_component
        caveat""",
    OPTIONAL_FACT: "weights_checksum mixers seed threshold control",
    OPTIONAL_SETTING: "given_option_tokens",
}
ROLES = defaultdict(lambda: SETTING, {name: role for role, names in _PLAIN.items() for name in names.split()})
ROLES.update({name: own.role for name, own in vars(Record).items() if isinstance(own, Attribute)})
