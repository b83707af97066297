"""The text of figures, and how users' text gets into one unharmed."""

import functools
import unicodedata
from contextlib import suppress
from importlib.metadata import distribution

import xarray as xr
from matplotlib import font_manager, rcParams
from matplotlib.font_manager import FontProperties

from ..analysis.decisions.contest import margin_unit
from ..results.record import Record
from ..results.schema import Result
from ..stats.groups import Groups

WORDS = {
    "centered_effect": "centred effect",
    "mlp": "MLP",
    "mlp_rescale": "MLP rescale",
    "kl": "KL",
    "kl_to_last": "KL to last",
}
METRIC_UNITS = {
    "probability": "probability",
    "log_probability": "log-probability, nats",
    "probability_difference": "probability difference",
    "kl": "KL, nats",
}
LAST_LATIN_MARK = "\u036f"
# matplotlib takes each character from the first of these that has it. The last one comes with matplotlib-fontja.
FALLBACK_FONTS = (
    "DejaVu Sans,Noto Sans CJK JP,Noto Sans Devanagari,Noto Sans Arabic,Noto Sans Thai,Noto Sans Bengali,"
    "Noto Sans Tamil,Arial Unicode MS,Hiragino Sans,Apple SD Gothic Neo,Yu Gothic,Malgun Gothic,Microsoft YaHei,"
    "Nirmala UI,IPAexGothic"
).split(",")
# Importing that package would change the user's settings.
JAPANESE = str(distribution("matplotlib-fontja").locate_file("matplotlib_fontja/fonts/ipaexg.ttf"))
font_manager.fontManager.ttflist += [
    font_manager.FontEntry(JAPANESE, name="IPAexGothic", weight=weight, size="scalable") for weight in (400, 700)
]


def fonts() -> tuple[list[str], frozenset[int]]:
    """The user's font families and then the installed fallbacks, and the characters that they cover."""
    return _fonts(*dict.fromkeys([*rcParams["font.family"], *FALLBACK_FONTS]))


@functools.cache
def _fonts(*families: str) -> tuple[list[str], frozenset[int]]:
    paths = {}
    for family in families:
        with suppress(ValueError):  # it is not installed
            paths[family] = font_manager.findfont(FontProperties(family=[family]), fallback_to_default=False)
    return list(paths), frozenset(code for path in paths.values() for code in font_manager.get_font(path).get_charmap())


def drawable(text: object) -> str:
    """Text with an escape for each character that is invisible or that no font has."""
    _, covered = fonts()
    shown = ""
    for character in str(text):
        # A mark needs a font that has its base too, which fails for word pieces such as "##" and a Thai vowel.
        is_mark = unicodedata.category(character).startswith("M") and character > LAST_LATIN_MARK
        is_stranded = is_mark and shown[-1:].isascii()
        can_draw = character.isprintable() and ord(character) in covered and not is_stranded
        shown += character if can_draw else ascii(character)[1:-1]
    return shown


def literal(text: object, most: int = 48) -> str:
    """A user's text as a label: never mathematics, and never hidden from a legend."""
    shown = drawable(text)
    if len(shown) > most:
        shown = shown[: most - 1] + "…"
    shown = shown.replace("$", r"\$")
    return " " + shown if shown.startswith("_") else shown


def label(name: object) -> str:
    """The name of a group, a component or a metric, for a reader."""
    return literal(WORDS.get(str(name), str(name).replace("_", " ")))


def in_margin_units(quantity: str, result: Result) -> str:
    """The label of an axis that shows margins or a sweep's metric, or changes of them."""
    metric = Record(result).metric
    unit = margin_unit(result) if metric == "margin" else METRIC_UNITS.get(metric, literal(metric.rpartition(" ")[0]))
    return f"{quantity} ({unit})"


def group_titles(groups: Groups) -> list[str]:
    """Each group's name and size. A number or a truth value says little without its field."""
    titles = []
    for name, size in zip(groups.names, groups.sizes, strict=True):
        field = "" if isinstance(name, str) else f"{label(next(iter(groups.fields)))}: "
        titles.append(f"{field}{label(name)} ({size})")
    return titles


def visible(token: str) -> str:
    """A token in which blanks can be seen."""
    shown = token.replace(" ", "·").replace("\n", "↵")
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in shown) or "∅"


def model_name(result: xr.Dataset) -> str:
    """A result's model, without its organisation or folder."""
    return literal(str(result.attrs["model"]).rstrip("/").rsplit("/", 1)[-1])
