"""Flags that several commands share, and their translation into arguments."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from ..prompts.readers.answers import FORMATS as ANSWER_FORMATS
from .output import FORMATS, guard_folder

Decorator = Callable[[Any], Any]
Flags = dict[str, Any]


def together(*decorators: Decorator) -> Decorator:
    """Several options as one decorator."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def integers_in(text: str) -> list[int]:
    """``16-19,23`` as integers; as in the papers, a range includes its end."""
    listed = []
    for part in map(str.strip, text.split(",")):
        ends = re.fullmatch(r"(\d+)-(\d+)", part)
        if re.fullmatch(r"-?\d+", part):
            listed.append(int(part))
        elif ends and int(ends[1]) <= int(ends[2]):
            listed += range(int(ends[1]), int(ends[2]) + 1)
        else:
            raise click.BadParameter(f"{text!r} is not a list such as 16-19,23.")
    return listed


def integers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    """The callback of a flag that takes such a list."""
    return None if text is None else integers_in(text)


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise click.BadParameter(f"{text!r} is not of the form i/n, such as 0/4.")
    return int(match[1]), int(match[2])


def _where(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, list[str]] | None:
    where: dict[str, list[str]] = {}
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not of the form FIELD=VALUE.")
        field, value = pair.split("=", 1)
        where.setdefault(field, []).append(value)
    return where or None


def _json(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not JSON: {error}") from None


def _choice(*values: str) -> click.Choice[str]:
    return click.Choice(values)


option = click.option
formats = option(
    "--format",
    multiple=True,
    type=_choice("png", "pdf", "svg"),
    expose_value=False,
    callback=lambda context, _, suffixes: context.meta.update({FORMATS: suffixes}),
    help="Of the figures; repeat. By default png.",
)
loading = together(
    option("--device", help="By default the accelerator, if there is one."),
    option("--dtype", type=_choice("float32", "bfloat16", "float16", "float64"), help="By default float32."),
    option("--revision", help="A hub branch, tag or commit."),
    option("--device-map", help="Spread the model over devices, for instance: auto."),
    option("--trust-remote-code", is_flag=True, default=None, help="Let the model's repository run its own code."),
)
stack = option("--stack", type=_choice("decoder", "encoder"), help="Which stack of an encoder-decoder.")
reading = together(
    option("--data", required=True, help="A file, a folder, a hub dataset, or sample:questions."),
    option("--text-column", "text", help="The column of the text or question, a nested a.b, or a text with {column}."),
    option("--passage-column", "passage", help="The column of a text that comes before it."),
    option("--messages-column", "messages", help="The column of a conversation."),
    option("--paired-column", "paired_with", help="The column of a second text, for --sources paired."),
    option("--answer-key", help="A file with one answer on each line."),
    option("--ignore-column", "ignore", multiple=True, help="A column to drop, so that no result holds it; repeat."),
    option("--ending-column", "ending", help="The column of a text that is scored after each choice."),
    option("--join", help="What stands between the text and an answer; '' for nothing."),
    option("--token-ids/--no-token-ids", default=None, help="Whether options that are numbers are token ids."),
    option("--verbatim/--no-verbatim", default=None, help="Whether the text lists its choices, and is fed as it is."),
    option("--choices-column", "choices", multiple=True, help="The column of the choices; repeat for one each."),
    option("--option", "options", multiple=True, help="A word to read after the text, or its column; repeat."),
    option("--answer-column", "answer", help="The column of the answer."),
    option("--id-column", "id", help="The column of ids."),
    option("--answer-format", type=_choice(*ANSWER_FORMATS), help="If the data leaves it open."),
    option("--where", multiple=True, callback=_where, help="Keep rows with FIELD=VALUE; repeat."),
    option("--first", type=int, help="Keep only the first rows."),
    option("--limit", type=int, help="Keep a random sample of this size."),
    option("--stratify", multiple=True, help="Sample evenly from each value of this field; repeat."),
    option("--seed", default=0, help="For sampling, shuffling and statistics."),
    option("--shuffle-options/--no-shuffle-options", default=None, help="Put the choices in a random order."),
    option("--score-by", type=_choice("letters", "texts", "open"), help="Letters, whole texts or an open answer."),
    option("--compact", is_flag=True, help="Store word options under the labels A, B, …, where they are many."),
    option("--instruction", help="The template's first line; '' for none."),
    option("--examples", help="A source of few-shot examples."),
    option("--shots", type=int, help="Examples for each prompt; by default 5."),
    option("--examples-as-turns", is_flag=True, help="Show the examples as earlier turns."),
    option("--bad-rows", type=_choice("error", "drop"), help="By default an error."),
    option("--encoding", help="Of a text file."),
    option("--delimiter", help="Of a text file."),
    option("--header/--no-header", default=None, help="Whether a table has a header."),
    option("--sheet", help="Of a workbook."),
    option("--config", help="Of a hub dataset."),
    option("--split", help="Of a hub dataset or a folder."),
    option("--stream", is_flag=True, help="Read a hub dataset without downloading it."),
)
tokenizing = together(
    option("--bos/--no-bos", default=None, help="Force the BOS token on or off."),
    option("--eos", is_flag=True, default=None, help="Append the EOS token."),
    option("--chat", is_flag=True, default=None, help="Apply the chat template."),
    option("--system", help="A system message, with --chat."),
    option("--chat-template-kwargs", callback=_json, help='With --chat, as JSON: {"enable_thinking": false}'),
    option("--chat-date", help="For a chat template that holds the date, such as 2026-01-31."),
    option("--max-tokens", type=int, help="A limit below the model's own."),
    option("--too-long", type=_choice("error", "cut", "cut_end", "skip"), help="By default an error."),
)
running = together(
    option("--model", required=True, help="A Hugging Face name or a folder."),
    option("--out", required=True, type=Path, help="The folder to write; the same command resumes it."),
    reading,
    loading,
    stack,
    option("--lens", help="norm (the default), raw, or the folder of a tuned lens."),
    option("--transfer", is_flag=True, help="Use a lens or a probe that was fitted on other weights or settings."),
    option("--position", help="A token index, or a span whose last token is read."),
    tokenizing,
    option("--layout", type=_choice("auto", "plain"), help="plain turns every shortcut off."),
    option("--batch-size", type=int, help="The most prompts in a batch."),
    option("--batch-tokens", type=int, help="The most tokens in a batch."),
    option("--workers", type=int, help="Spread the work over this many Ray workers."),
    option("--shard", callback=_shard, help="Run only part i/n, counting from 0; see merge."),
    option("--overwrite", is_flag=True, help="Start the folder again."),
    option("--progress/--no-progress", default=True, help="Show a progress bar."),
    formats,
)
top_tokens = option("--top-tokens", type=int, help="Keep this many top tokens for each layer.")
keeping = together(
    option("--keep", multiple=True, help="states, residual, vocabulary or a hook point; repeat."), top_tokens
)
by = option("--by", multiple=True, help="Group by this metadata field; repeat.")
names = option("--name", "names", multiple=True, help="What each result is called, in their order; repeat.")
center = option("--center/--no-center", default=True, help="Remove each update's mean over the vocabulary.")
corrected = option(
    "--corrected/--no-corrected", default=True, help="Find windows from the corrected rotation, or from the paper's."
)
settling = together(
    option("--tail", type=int, help="Last layers that must be settled."),
    option("--floor", default=0.3, show_default=True, help="The smallest settled |margin|."),
)
saving = together(
    option("--out", type=Path, help="A folder for the result, its tables and its figures."),
    option("--overwrite", is_flag=True, help="Replace a result that is there."),
    formats,
)
partial = option("--partial", is_flag=True, help="Open the finished prompts of an unfinished folder.")
source = click.argument("run", type=Path)

LOADING = ("device", "dtype", "revision", "device_map", "trust_remote_code")
READING = """text choices options answer id answer_format where first limit stratify shuffle_options examples shots
bad_rows encoding delimiter header sheet config split stream score_by passage messages paired_with answer_key ignore
verbatim examples_as_turns ending join token_ids""".split()


def index_or_name(text: str) -> int | str:
    """A position as it is typed."""
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def take(flags: Flags, names: Iterable[str]) -> Flags:
    """Remove these flags, and return those that were given."""
    return {name: value for name in names if (value := flags.pop(name, None)) is not None and value != ()}


def prompts_of(flags: Flags) -> "list[tlt.Prompt]":
    """Read the prompts, and remove their flags."""
    data = flags.pop("data")
    instruction = flags.pop("instruction")
    reading = take(flags, READING)
    for name in ("choices", "options"):
        if len(reading.get(name, ())) == 1:  # one column that lists them
            (reading[name],) = reading[name]
    reading["seed"] = flags.pop("seed")
    if instruction is not None:
        reading["template"] = tlt.Template(instruction)
    if data.startswith("sample:"):
        prompts = tlt.sample_prompts(data.removeprefix("sample:"), **reading)
    else:
        prompts = tlt.read_prompts(data, **reading)
    return [prompt.compact() for prompt in prompts] if flags.pop("compact") else prompts


def work_of(flags: Flags) -> "tuple[str, list[tlt.Prompt], Flags]":
    """The model's name, the prompts, and the remaining flags as arguments."""
    flags = dict(flags)
    guard_folder(flags["out"], flags["overwrite"])
    model = flags.pop("model")
    prompts = prompts_of(flags)
    load = take(flags, LOADING)
    flags["position"] = flags["position"] and index_or_name(flags["position"])
    return model, prompts, take(flags, list(flags)) | {"load": load}
