"""The package's messages as a terminal needs them: with flags for arguments, and with no control characters."""

import ast
import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress

import click

QUOTED = r"""(?:'[^'\n]*'|"[^"\n]*")"""
VALUE = rf"{QUOTED}|\{{[^{{}}]*\}}|\[[^\[\]]*\]|True|False|None|-?\d+(?:\.\d+)?"
# Quoted text may be the user's, and a call is Python in any case. Both are matched first, and so stay as they are.
KEPT = rf"(?<!\w){QUOTED}|[\w.]+\([^()]*\)"
ADVICE = re.compile(rf"{KEPT}|(?<![\w-])(?P<name>[a-z_]+)=(?P<value>{VALUE})?|tlt\.(?P<function>\w+)")

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def echo(text: str = "", err: bool = False, nl: bool = True) -> None:
    """Print with control characters spelled out, since a terminal would obey those in a prompt or a completion."""
    click.echo(spelled_out(text), err=err, nl=nl)


def spelled_out(text: str) -> str:
    """The text with an escape, such as ``\\x1b``, for each control character but the tab and the line end."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def in_flags(message: str, commands: Iterable[click.Command]) -> str:
    """The message with flags for arguments. Where commands name one differently, the first command counts."""
    commands = list(commands)
    options = {option.name: option for command in reversed(commands) for option in command.params}
    flags = {name: option for name, option in options.items() if name and isinstance(option, click.Option)}
    names = {(command.name or "").replace("-", "_"): command.name for command in commands}

    def translated(match: re.Match[str]) -> str:
        if match["function"] in names:
            return f"`tl-trajectory {names[match['function']]}`"
        if match["name"] in flags and match["value"] is None:
            return flags[match["name"]].opts[0]
        with suppress(KeyError, ValueError, SyntaxError):  # it has no flag
            value = ast.literal_eval(match["value"])
            arguments = value if match["name"] == "load" else {match["name"]: value}
            return " ".join(_typed(flags[name], given) for name, given in arguments.items())
        return match[0]

    return ADVICE.sub(translated, message)


def _typed(option: click.Option, value: object) -> str:
    flag = option.opts[0]
    if value is True:
        return flag
    if value is False or value is None:
        return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
    if isinstance(value, list):
        return " ".join(_typed(option, item) for item in value)
    return f"{flag} {shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))}"


def advised(message: object) -> str:
    """A message as the running command gives it."""
    context = click.get_current_context(silent=True)
    group = context and context.find_root().command
    if context is None or not isinstance(group, click.Group):
        return str(message)
    running = group.commands[context.find_root().invoked_subcommand or ""]
    return in_flags(str(message), [running, *group.commands.values()])
