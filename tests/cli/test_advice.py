"""On the command line, advice names flags."""

import json

import pytest
from click.testing import CliRunner

import tl_trajectory as tlt
from tl_trajectory.cli import main
from tl_trajectory.cli.advice import in_flags
from tl_trajectory.engine.generation import Writer, Written


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("Pass overwrite=True.", "Pass --overwrite."),
        ("Name it with text=, or pass header=False.", "Name it with --text-column, or pass --no-header."),
        ('Pass too_long="skip", or join="".', "Pass --too-long skip, or --join ''."),
        ("Pass load={'device': 'cuda'}; then", "Pass --device cuda; then"),
        (
            'Pass chat_template_kwargs={"enable_thinking": False}.',
            """Pass --chat-template-kwargs '{"enable_thinking": false}'.""",
        ),
        (
            "The model's limit=3 isn't it, so drop ignore=['a b', 'c'].",
            "The model's --limit 3 isn't it, so drop --ignore-column 'a b' --ignore-column c.",
        ),
        ("Give them the same with tlt.margins.", "Give them the same with `tl-trajectory margins`."),
        (
            "Prompt 'text=3' under Noise(seed=0) has no hf_model=.",
            "Prompt 'text=3' under Noise(seed=0) has no hf_model=.",
        ),
    ],
)
def test_arguments_become_flags(message, wanted):
    assert in_flags(message, [main.commands["trace"], *main.commands.values()]) == wanted


def test_the_advice_of_an_error_can_be_typed(folder, tmp_path):
    command = ["trace", "--model", str(folder("llama")), "--data", "sample:questions", "--limit", "2"]
    command += ["--max-tokens", "20", "--out", str(tmp_path), "--keep", "none"]
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code == 1 and "--too-long cut" in refused.output and "too_long" not in refused.output
    assert CliRunner().invoke(main, [*command, "--too-long", "cut"]).exit_code == 0


def test_control_characters_are_printed_as_escapes(model, folder, tmp_path, monkeypatch):
    text = "a\x1b]0;b\x07\x08\x9b"
    ids = tlt.tokenize(model, text, bos=False).ids[0].tolist()
    monkeypatch.setattr(Writer, "write", lambda self, jobs, tick: [Written([*ids, 2], 0, 0)])
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    for command in (["read"], ["generate", "--model", str(folder("llama")), "--out", str(tmp_path / "out")]):
        printed = CliRunner().invoke(main, [*command, "--data", str(tmp_path / "a.jsonl")], color=True).output
        assert r"a\x1b]0;b\x07\x08\x9b" in printed and printed.replace("\n", "").isprintable()
