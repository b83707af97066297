"""The options that `trace` and every experiment share. Signatures, help and command-line flags all come from here."""

from __future__ import annotations

import datetime
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..errors import TrajectoryError, check_choice, check_count, check_flags, check_tokenizer, is_integer, listing
from ..prompts.prompt import Prompt
from ..results.doubts import Arguments, Made, keeps_doubts
from ..results.storage.folder import RunFolder
from ..stats.independence import require_field

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ..lenses.lens import LensChoice
    from ..models.text.option_tokens import GivenTokens

RECORDED = ("position", "bos", "eos", "chat", "system", "max_tokens", "too_long")
HINTS = {
    "enable_thinking": " Arguments of a chat template go in chat_template_kwargs={…}.",
    "out": " This function takes no out=. Store what it returns, such as a lens by its .save(folder).",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of one call, checked.

    Keyword Args:
        lens: ``"norm"`` (the model's own head), ``"raw"`` (without the final norm), the result of `fit_lens`, the
            folder of a tuned lens, or TransformerLens's `JacobianLens` or its file.
        position: Where the answer is read: a token index, or a span's last token. By default the last token; for BERT
            ``[MASK]`` or else ``[CLS]``; for T5 the first decoder step.
        out: A folder that is written as the work goes on. The same call resumes it.
        bos: Force the BOS token on or off; by default a dictionary's configuration decides, or else the tokenizer.
        eos: Append the EOS token.
        chat: Apply the chat template. The span ``cue`` is then the start of the assistant's message.
        system: A system message, with `chat`.
        chat_template_kwargs: Arguments of the template, such as ``{"enable_thinking": False}``.
        chat_date: The date for a template that holds one, such as ``"2026-01-31"``. By default it is 2024-07-26, or the
            one with which `out` was begun.
        max_tokens: A limit below the model's own.
        too_long: What becomes of a prompt beyond the limit. ``"cut"`` cuts it from the left.
        groups: The metadata field whose prompts are one unit of evidence in intervals, tests and held-out splits. By
            default it is ``item``, and ``"prompt"`` ignores that. Repeats of one prompt always count once.
        option_tokens: ``"first"`` reads word options at their first token. Or token ids by option label.
        transfer: Use a lens, a probe or a dictionary that was fitted on other weights, which is otherwise refused.
        stack: Which stack of an encoder-decoder is traced; by default the decoder.
        tokenizer: In place of the model's published one.
        load: Arguments for `load_model`, where `model` is a name.
        layout: ``"plain"`` turns every shortcut off.
        batch_size: The most prompts in a batch.
        batch_tokens: The most tokens in a batch.
        progress: Show a bar on work that takes more than two seconds.
        overwrite: Start `out` again.
        workers: Spread the work over this many Ray workers.
        shard: Run and return only part i of n, counting from 0; see `merge`.
    """

    lens: LensChoice = "norm"
    position: int | str | None = None
    out: str | Path | None = None
    bos: bool | None = None
    eos: bool = False
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, object] | None = None
    chat_date: str | None = None
    max_tokens: int | None = None
    too_long: Literal["error", "cut", "cut_end", "skip"] = "error"
    groups: str | None = None
    option_tokens: GivenTokens = None
    transfer: bool = False
    stack: Literal["decoder", "encoder"] | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    load: Mapping[str, Any] | None = None
    layout: Literal["auto", "plain"] = "auto"
    batch_size: int | None = None
    batch_tokens: int | None = None
    progress: bool = True
    overwrite: bool = False
    workers: int | None = None
    shard: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_choice("too_long", self.too_long, ("error", "cut", "cut_end", "skip"))
        check_choice("layout", self.layout, ("auto", "plain"))
        check_flags(**{name: getattr(self, name) for name in "bos eos chat transfer overwrite progress".split()})
        for name in ("max_tokens", "batch_size", "batch_tokens", "workers"):
            check_count(name, getattr(self, name), optional=True)
        check_tokenizer(self.tokenizer)
        self._check_chat()
        if not isinstance(self.option_tokens, Mapping | None) and str(self.option_tokens) != "first":
            raise TrajectoryError('option_tokens= takes "first", or a dictionary from each option to its token ids.')
        if not (self.position is None or isinstance(self.position, str) or is_integer(self.position)):
            raise TrajectoryError(f"position={self.position!r} must be a token index or the name of a span.")
        if self.shard is None:
            return
        is_pair = isinstance(self.shard, tuple | list) and len(self.shard) == 2 and all(map(is_integer, self.shard))
        if not (is_pair and 0 <= self.shard[0] < self.shard[1]):
            raise TrajectoryError(f"shard={self.shard!r} must be (i, n), with i counting from 0 to n - 1.")
        if self.out is None:
            raise TrajectoryError("A shard is written to a folder. Pass out= as well.")

    def _check_chat(self) -> None:
        for name in ("system", "chat_template_kwargs", "chat_date"):
            if getattr(self, name) is not None and not self.chat:
                raise TrajectoryError(f"{name}= needs the chat template. Pass chat=True as well.")
        if not isinstance(self.system, str | None) or not isinstance(self.chat_template_kwargs, Mapping | None):
            raise TrajectoryError("system= takes a text, and chat_template_kwargs= a dictionary.")
        try:
            datetime.date.fromisoformat(self.chat_date or "2000-01-01")
        except (ValueError, TypeError):
            raise TrajectoryError(f"chat_date={self.chat_date!r} must be a text such as '2026-01-31'.") from None

    @classmethod
    def of(cls, options: Mapping[str, Any], prompts: Sequence[Prompt] = ()) -> Settings:
        """From keyword arguments. Conversations turn the chat template on."""
        are_conversations = bool(prompts) and all(prompt.is_chat for prompt in prompts)
        settings = cls(**{"chat": are_conversations, **options})
        require_field(prompts, settings.groups)
        return settings._with_the_folders_date() if settings.chat and not settings.chat_date else settings

    def _with_the_folders_date(self) -> Settings:
        """A template may hold the date. That of a folder stays the one with which it was begun."""
        starts_anew = self.overwrite and self.shard is None
        if self.out is None or starts_anew or not RunFolder(self.out).is_started():
            return self
        return replace(self, chat_date=RunFolder(self.out).frame().attrs.get("chat_date"))

    def record(self) -> dict[str, object]:
        """How text became tokens, for provenance."""
        recorded = {name: getattr(self, name) for name in RECORDED}
        if self.chat_template_kwargs:
            recorded["chat_template_kwargs"] = dict(sorted(self.chat_template_kwargs.items()))
        return recorded


def takes_options(function: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Mark a public function that runs a model. Its result keeps all that it warns of.

    The options of its ``**options: Unpack[…]`` show in its signature, for `help`, and any other is an error.
    """
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    known = get_args(options.annotation)[0].__optional_keys__
    shared = {name: option for name, option in inspect.signature(Settings).parameters.items() if name in known}

    @wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        if unknown := kwargs.keys() - known - {parameter.name for parameter in own}:
            hint = "".join(HINTS.get(name, "") for name in sorted(unknown))
            raise TrajectoryError(
                f"There is no option {listing(sorted(unknown))}.{hint} They are: {listing(shared, 30)}."
            )
        return function(*args, **kwargs)

    vars(checked)["__signature__"] = signature.replace(parameters=[*own, *shared.values()])
    return keeps_doubts(checked)
