"""A type's name says which type is meant, wherever it is read."""

import re
from collections import Counter
from pathlib import Path

import tl_trajectory as tlt


def test_each_name_of_a_class_or_an_alias_is_used_once():
    texts = [path.read_text("utf-8") for path in Path(tlt.__file__).parent.rglob("*.py")]
    definition = re.compile(r"^class _?(\w+)|^_?([A-Z][a-z]\w*) =", re.MULTILINE)
    counts = Counter(name or alias for text in texts for name, alias in definition.findall(text))
    assert counts["Prompt"] == counts["Prompts"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
