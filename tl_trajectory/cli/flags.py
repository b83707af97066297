"""Turning the arguments of functions into flags, and flags back into arguments."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from .declared import Parameter, meaning, parameters
from .output import FORMATS, guard_folder

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
Flags = dict[str, Any]


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator."""

    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def integers(text: str) -> list[int]:
    """``16-19,23`` as integers; as in the papers, a range includes its end."""
    listed = []
    for part in map(str.strip, text.split(",")):
        ends = re.fullmatch(r"(\d+)-(\d+)", part)
        if re.fullmatch(r"-?\d+", part):
            listed.append(int(part))
        elif ends and int(ends[1]) <= int(ends[2]):
            listed += range(int(ends[1]), int(ends[2]) + 1)
        else:
            raise ValueError(f"{text!r} is not a list such as 16-19,23.")
    return listed


def position(text: str) -> int | str:
    """A token index, or a name."""
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def part(text: str) -> tuple[int, int]:
    """A shard."""
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise ValueError(f"{text!r} is not of the form i/n, such as 0/4.")
    return int(match[1]), int(match[2])


def result(path: str) -> object:
    """A stored result."""
    return tlt.load(path)


def _where(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, list[str]] | None:
    where: dict[str, list[str]] = {}
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not of the form FIELD=VALUE.")
        field, value = pair.split("=", 1)
        where.setdefault(field, []).append(value)
    return where or None


def one_or_list(ctx: click.Context, param: click.Parameter, values: tuple[object, ...]) -> object:
    """The callback of a flag that may be repeated."""
    return values[0] if len(values) == 1 else list(values) or None


SEVERAL: Flags = {"multiple": True, "callback": one_or_list}
# How a flag is read, by the first of these patterns with which its argument's annotation begins.
READINGS: dict[str, Flags] = {
    r"(Layers|Iterable\[int)": {"type": integers},
    r"(Position\b|Over)": {"type": position, **SEVERAL},
    r"int \| str": {"type": position},
    r"tuple\[int": {"type": part, "metavar": "I/N"},
    r"(int|Vocabulary)": {"type": int},
    r"float": {"type": float},
    r"xr.Dataset": {"type": result},
    r"Mapping": {"type": json.loads, "metavar": "JSON"},
    r"Where": {"multiple": True, "callback": _where, "metavar": "FIELD=VALUE"},
    r"(By|Keep|WordOptions|.*(Sequence|Iterable)\[(str|Field))": SEVERAL,
}


def _option(function: str, parameter: Parameter, flag: str | None) -> Decorator:
    name, annotation, default = parameter
    flag = flag or "--" + name.replace("_", "-")
    reading = next((reading for pattern, reading in READINGS.items() if re.match(pattern, annotation)), {})
    text = meaning(function, name) + (" Repeat it for several." if reading.get("multiple") else "")
    if re.fullmatch(r"[\d.]+|'\w+'|True", default or ""):
        text += f"  [default: {default}]"
    if annotation.startswith("bool"):
        return click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=text)
    if choices := re.fullmatch(r"Literal\[([^]]*)\]( \| (None|torch.*))?", annotation):
        reading = {"type": click.Choice(re.findall(r"'(\w+)'", choices[1]))}
    return click.option(flag, name, required=default is None, help=text, **reading)


def of(function: str, without: str = "", only: str = "", **named: str) -> Decorator:
    """Flags for a function's arguments. One that is not given is None, so the function's own default counts.

    `without` and `only` list arguments, and `named` gives those whose flag has another name.
    """
    chosen = [own for own in parameters(function).values() if own.name not in without.split()]
    chosen = [own for own in chosen if own.name in only.split() or not only]
    return together(*(_option(function, own, named.get(own.name)) for own in chosen))


LOADING = "device dtype revision device_map trust_remote_code"
COLUMNS = {name: f"--{name}-column" for name in "text passage choices answer id messages ending ignore".split()}
formats = click.option(
    "--format",
    multiple=True,
    type=click.Choice(["png", "pdf", "svg"]),
    expose_value=False,
    callback=lambda context, _, suffixes: context.meta.update({FORMATS: suffixes}),
    help="Of the figures; repeat. By default png.",
)
model = together(click.option("--model", required=True, help="A hub name or a folder."), of("load_model", only=LOADING))
reading = together(
    click.option("--data", required=True, help="A file, a folder, a hub dataset, or sample:questions."),
    of("read_prompts", "source template", options="--option", paired_with="--paired-column", **COLUMNS),
    click.option("--compact", is_flag=True, help="Store word options under the labels A, B, …, where they are many."),
    click.option("--instruction", help="The template's first line; '' for none."),
)
folder = click.option("--out", required=True, type=Path, help="The folder to write; the same command resumes it.")
running = together(model, folder, reading, of("Settings", "out tokenizer load"), formats)
by = click.option("--by", multiple=True, help="Group by this metadata field; repeat.")
saving = together(
    click.option("--out", type=Path, help="A folder for the result, its tables and its figures."),
    click.option("--overwrite", is_flag=True, help="Replace a result that is there."),
    formats,
)


def take(flags: Flags, names: Iterable[str] | None = None) -> Flags:
    """Remove these flags, by default all, and return those that were given."""
    names = list(flags if names is None else names)
    return {name: value for name in names if (value := flags.pop(name, None)) is not None}


def prompts_of(flags: Flags) -> "list[tlt.Prompt]":
    """Read the prompts, and remove their flags."""
    data = flags.pop("data")
    reading = take(flags, parameters("read_prompts"))
    if (instruction := flags.pop("instruction")) is not None:
        reading["template"] = tlt.Template(instruction)
    if data.startswith("sample:"):
        prompts = tlt.sample_prompts(data.removeprefix("sample:"), **reading)
    else:
        prompts = tlt.read_prompts(data, **reading)
    return [prompt.compact() for prompt in prompts] if flags.pop("compact") else prompts


def work_of(flags: Flags) -> "tuple[str, list[tlt.Prompt], Flags]":
    """The model's name, the prompts, and the remaining flags as arguments."""
    flags = dict(flags)
    guard_folder(flags["out"], bool(flags["overwrite"]))
    name = flags.pop("model")
    prompts = prompts_of(flags)
    load = take(flags, LOADING.split())
    return name, prompts, take(flags) | {"load": load}
