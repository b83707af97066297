"""What must hold while TransformerLens loads a model: no noise, no installs, and no random weights."""

import logging
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any
from unittest import mock

import transformers

from ...errors import TrajectoryError, listing

INSTALLER = "transformer_lens.model_bridge.sources.transformers.helpers._ensure_torchvision"
NOT_FOR_TEXT = re.compile(r"vision|visual|audio|multi_modal")
IRRELEVANT = re.compile(r"deprecated|add `is_decoder=True", re.IGNORECASE)  # BERT is meant to look both ways

_loading = threading.RLock()  # what is changed here belongs to the whole process


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the libraries' progress bars and deprecation notes, but not their reports on weights."""

    def keep(record: logging.LogRecord) -> bool:
        return not IRRELEVANT.search(record.getMessage())

    with _loading, ExitStack() as afterwards, warnings.catch_warnings(), redirect_stdout(None):
        warnings.simplefilter("ignore", DeprecationWarning)
        if transformers.logging.is_progress_bar_enabled():
            afterwards.callback(transformers.logging.enable_progress_bar)
        transformers.logging.disable_progress_bar()
        for handler in [logging.getLogger(), *logging.getLogger("transformers").handlers]:
            handler.addFilter(keep)
            afterwards.callback(handler.removeFilter, keep)
        yield


@contextmanager
def guarded(token: str | None, arguments: dict[str, Any], finish: Callable[[Any], Any]) -> Iterator[None]:
    """Step between TransformerLens and Hugging Face, whose arguments and reports it does not pass on.

    Args:
        token: For gated models. TransformerLens reads it only from the environment.
        arguments: Added to those of the model's `from_pretrained`.
        finish: Applied to the Hugging Face model before TransformerLens sees it.
    """
    thread = threading.get_ident()

    def from_pretrained(cls: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return usual(cls, name, *args, **kwargs)
        model, report = usual(cls, name, *args, **kwargs | arguments | {"output_loading_info": True})
        if missing := sorted(key for key in report["missing_keys"] if not NOT_FOR_TEXT.search(key)):
            raise TrajectoryError(
                f"The checkpoint {name!r} lacks the weights {listing(missing, 4)}, which would be random. "
                "Use a checkpoint with a language-model head, not an embedding model or a classifier."
            )
        return finish(model)

    with _loading, ExitStack() as stack:
        usual = transformers.PreTrainedModel.from_pretrained.__func__
        stack.enter_context(
            mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
        )
        # Where a multimodal processor fails to load, TransformerLens runs pip, which can replace torch.
        with suppress(AttributeError, ImportError):  # versions without that step
            stack.enter_context(mock.patch(INSTALLER, lambda: False))
        if token is not None:
            stack.enter_context(mock.patch.dict(os.environ, HF_TOKEN=token))
        yield
