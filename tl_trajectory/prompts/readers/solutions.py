"""Worked solutions, which some datasets give in place of the answer."""

import re

BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}")
CONCLUSION = re.compile(r"[.!\n]\s?(?:So,? |Thus,? |Therefore,? )?[Tt]he (?:final )?answer is:? ([^\n]{1,40}?)\.?\Z")


def split_solution(text: str) -> tuple[str, str] | None:
    """The chain and its result, if the text is a solution that marks its result. GSM8K writes ``#### 24``."""
    text = text.strip()
    chain, mark, result = text.rpartition("####")
    if mark and chain.strip() and result.strip() and "\n" not in result:
        return chain.rstrip(), result.strip()
    if concluded := CONCLUSION.search(text):
        boxed = BOXED.search(concluded[1])
        return text, (boxed or concluded)[1]
    last_box = BOXED.match(text, max(text.rfind("\\boxed{"), 0))
    return (text, last_box[1]) if last_box and last_box.start() else None
