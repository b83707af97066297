"""A second model, on which sources are run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..engine.choosing import NO_NEEDS, runner_for
from ..engine.jobs import Job
from ..engine.runner import Runner
from ..engine.selfcheck import checked
from ..errors import TrajectoryError
from ..models.loading.load_model import ModelOrName, load_model
from ..models.loading.origins import plain_tokenizer
from ..models.network import Network, turn_on
from ..models.text.tokens import Encoded, Encoder


class SourceModel:
    """Runs the very tokens of the target's `encoder`. One that is named is loaded in the target's dtype, beside it."""

    def __init__(self, model: ModelOrName, encoder: Encoder) -> None:
        target = encoder.net
        if isinstance(model, str | Path):
            placement: dict[str, Any] = (
                {"device_map": "auto"} if target.model.cfg.n_devices > 1 else {"device": target.device}
            )
            model = load_model(model, dtype=target.dtype, **placement)
        self.encoder = encoder
        self.net = net = Network(model, target.stack if target.prefix and hasattr(model, "encoder_blocks") else None)
        self.require_same("kind", net.kind, target.kind)
        self.require_same("width", net.model.cfg.d_model, target.model.cfg.d_model)
        self.require_same("weight processing", net.weight_processing, target.weight_processing)
        with turn_on(model):
            if net.user_hooks():
                raise TrajectoryError(
                    f"The source model {net.name} has hooks, which no result could record. Remove them."
                )
            self.wiring = checked(net)
        given = encoder.settings.tokenizer
        self._tokenizer = given if given and model.tokenizer is None else plain_tokenizer(model)
        self._shared_ids: set[int] = set()

    def require_same(self, what: str, own: object, targets: object, remedy: str = "") -> None:
        """Refuse a difference from the target."""
        if own != targets:
            raise TrajectoryError(
                f"The source model {self.net.name} has the {what} {own!r}, but {self.encoder.net.name} has "
                f"{targets!r}. {remedy or 'Use a model that agrees in that, such as a fine-tune.'}"
            )

    def require_tokens(self, ids: Iterable[int]) -> None:
        """Refuse ids that mean something else here."""
        for id in set(map(int, ids)) - self._shared_ids:
            own, targets = (each.convert_ids_to_tokens(id) for each in (self._tokenizer, self.encoder.tokenizer))
            self.require_same(
                "token", own, targets, f"Their tokenizers must agree on all that is fed, but differ at id {id}."
            )
            self._shared_ids.add(id)

    def require_fit(self, source: Encoded) -> None:
        """Refuse a source that this model cannot run."""
        self.require_tokens(source.ids)
        for answer in source.continuations:
            self.require_tokens([*answer.ids, *answer.steps, *answer.targets])
        if self.net.context and len(source.longest) > self.net.context:
            raise TrajectoryError(
                f"{source.prompt.name} is longer than the {self.net.context} tokens that the source model "
                f"{self.net.name} can take. Pass max_tokens= and too_long=."
            )

    def runner(self, jobs: Iterable[Job]) -> Runner:
        """The fastest for these jobs."""
        longest = max(jobs, key=lambda job: len(job.ids))
        return runner_for(self.net, self.wiring, longest, self.encoder.settings, NO_NEEDS)
