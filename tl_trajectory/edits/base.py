"""The base of all edits."""

from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

from torch import Tensor

from ..engine.runner import Runner
from ..errors import TrajectoryError
from ..models.loading.load_model import Model
from ..models.network import Network, taking_turns
from ..models.wiring.examining import wiring_of
from ..prompts.collection import Prompts, as_prompts
from ..prompts.prompt import without_answer
from ..prompts.samples import sample_prompts
from ..work.options import HookOptions
from ..work.settings import Settings, takes_options
from .dictionaries import dictionaries_in, encoder_for, examined, gradient_guard
from .plain_hooks import ANY_PROMPT, Reach, plain_hooks
from .plan import Plan, Scope
from .sources import Mean, Prompted


class Edit:
    """An intervention. It is a printable value, which `trace` applies and records."""

    def _resolve(self, scope: Scope) -> Plan:
        """Check this edit against a model, and say what it does there."""
        raise NotImplementedError

    def _reach(self) -> Reach:
        return Reach()

    def _redrawn(self, draw: int) -> Self:
        """This edit with other random numbers, if it has any."""
        return self

    @takes_options
    @taking_turns
    def hooks(
        self,
        model: Model,
        prompts: Prompts | None = None,
        *,
        tokens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **options: Unpack[HookOptions],
    ) -> list[tuple[str, Callable[..., Any]]]:
        """This edit as ``(hook name, function)`` pairs for ``model.run_with_hooks``.

        Args:
            model: The model that will run.
            prompts: The prompts of the batch, which tell where spans and decision positions lie.
                Without them the decision position is each row's last token that is no padding.
            tokens: The batch, if it is not ``tlt.tokenize(model, prompts).ids``. For a dictionary that was trained
                with a BOS token, the batch must have one.
            attention_mask: Its mask, if it has one.
            **options: See `trace`; these also apply to an edit's source or reference.

        Example:
            >>> hooks = tlt.Ablate("mlp", [1]).hooks(model, prompts[0])
            >>> logits = model.run_with_hooks(tlt.tokenize(model, prompts[0]).ids, fwd_hooks=hooks)
        """
        prompt_list = [] if prompts is None else as_prompts(prompts)
        settings = Settings.of(options, prompt_list)
        net = Network(model, settings.stack)
        dictionaries = dictionaries_in([self])
        encoder = encoder_for(net, settings, dictionaries)
        scope = Scope(net, wiring_of(net), encoder, prompt_list or [ANY_PROMPT])
        hooks = plain_hooks(self, self._resolve(scope), self._reach(), scope, tokens, attention_mask)
        for features in dictionaries:
            texts = prompt_list or map(without_answer, sample_prompts("facts", limit=16))
            encoded = [encoder.encode(prompt) for prompt in texts]
            examined(scope, Runner(net, scope.wiring, most=1), encoded, [features], tokens)
            if isinstance(getattr(self, "_source", None), Mean | Prompted):
                hooks.append(gradient_guard(scope, features))
        return hooks


Edits = Edit | Iterable[Edit]


def as_edits(edits: Edits) -> tuple[Edit, ...]:
    """One edit or several, as a tuple."""
    listed = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    if wrong := [edit for edit in listed if not isinstance(edit, Edit)]:
        raise TrajectoryError(f"{wrong[0]!r} is no edit. Wrap a hook function of your own as tlt.Hook(name, function).")
    return listed


def plan_of(edits: Iterable[Edit], scope: Scope) -> Plan:
    return sum((edit._resolve(scope) for edit in edits), Plan())
