"""Programs that were written against any release keep working."""

import json
from operator import attrgetter
from pathlib import Path

import frozen
import pytest

import tl_trajectory as tlt
from tl_trajectory.cli import main


def promised(part):
    """Each entry of each release, as (name, description)."""
    files = sorted((Path(__file__).parents[1] / "fixtures").glob(f"release_*/{part}.json"))
    entries = [(file.parent.name, *entry) for file in files for entry in json.loads(file.read_text()).items()]
    return [pytest.param(name, described, id=f"{release}-{name}") for release, name, described in entries]


# What the first release took through **options, with a value of each.
OPTIONS = dict(
    position=-1,
    bos=True,
    eos=True,
    chat=True,
    system="Be brief",
    max_tokens=200,
    too_long="cut",
    lens="raw",
    stack="decoder",
    tokenizer=None,
    option_tokens={"A": 5},
    load=None,
    layout="plain",
    batch_size=2,
    batch_tokens=99,
    progress=False,
    out=None,
    overwrite=True,
    workers=None,
    shard=None,
)


def broken_calls(released, current):
    """The arguments of a released signature that a call could no longer pass as it did."""

    def positional(signature):
        return [name for name, (kind, _) in signature.items() if kind.startswith("POSITIONAL")]

    def kinds(signature):
        return {kind for kind, _ in signature.values() if kind.startswith("VAR")}

    broken = sorted(kinds(released) - kinds(current))
    named = {name: default for name, (kind, default) in released.items() if not kind.startswith("VAR")}
    for name, default in named.items():
        if name not in current or default not in (None, current[name][1]):
            broken.append(name)
    broken += [name for i, name in enumerate(positional(released)) if positional(current)[i : i + 1] != [name]]
    required = [name for name, (kind, default) in current.items() if default is None and not kind.startswith("VAR")]
    return broken + [name for name in required if name not in named]


def test_every_name_is_still_there():
    current = {*tlt.__all__, *(f"plot.{name}" for name in tlt.plot.__all__)}
    assert {entry.values[0] for entry in promised("names")} - current == set()


@pytest.mark.parametrize(("name", "released"), promised("signatures"))
def test_every_call_still_fits(name, released):
    assert broken_calls(released, frozen.signature(attrgetter(name)(tlt))) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda run, other=1, *, seed=0: None,
        lambda run, width=2, *, seed=0: None,
        lambda run, *, width=1, seed=0: None,
        lambda run, width=1, *, seed=0, new: None,
        lambda run, new=0, width=1, *, seed=0: None,
        lambda run, width=1: None,
    ],
)
def test_a_changed_signature_is_noticed(changed):
    released = frozen.signature(lambda run, width=1, *, seed=0: None)
    assert broken_calls(released, frozen.signature(lambda run, width=1, more=2, *, seed=0, new=3: None)) == []
    assert broken_calls(released, frozen.signature(changed)) != []


def test_the_shared_options_are_still_taken(model, questions):
    for work in frozen.resumable(model).keys() - {"chat_run", "probe_scores"}:
        assert frozen.resumable(model)[work](**OPTIONS).sizes["prompt"] == 4
    assert len(tlt.tokenize(model, questions, **OPTIONS).ids) == 6
    assert json.loads(tlt.trace(model, questions, **OPTIONS).attrs["option_tokens"])["A"] == [5]
    tokenization = {name: OPTIONS[name] for name in "position bos eos chat system max_tokens too_long".split()}
    assert tlt.Ablate("mlp", [1]).hooks(model, questions, **tokenization)


@pytest.mark.parametrize(("command", "flags"), promised("commands"))
def test_every_flag_still_means_the_same(command, flags):
    current = json.loads(json.dumps(frozen.flags(main.commands[command])))
    for flag, released in flags.items():
        assert set(released["choices"]) <= set(current[flag]["choices"])
        assert current[flag] | {"choices": None} == released | {"choices": None}
    assert [flag for flag in current.keys() - flags.keys() if current[flag]["required"]] == []
