"""A class's name says which class is meant, wherever it is read."""

import re
from collections import Counter
from pathlib import Path

import tl_trajectory as tlt


def test_each_class_name_is_used_once():
    texts = [path.read_text("utf-8") for path in Path(tlt.__file__).parent.rglob("*.py")]
    counts = Counter(name for text in texts for name in re.findall(r"^class _?(\w+)", text, re.MULTILINE))
    assert counts["Prompt"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
