"""From streams at the decision position to the variables of a run."""

import json
from collections.abc import Collection, Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ..analysis.decomposition import step_terms
from ..analysis.margins import Contest, answer_index, margin_variables, path_variables
from ..edits.plan import Job
from ..errors import TrajectoryError
from ..models.basis import Basis
from ..results.schema import Array, Variables, objects, with_variables
from .heads import HeadSplit
from .passes import Captured, Read, Request, Tensors
from .scores import OptionTable, by_label
from .session import Session
from .vocabulary import TOP, vocabulary_pass

KEEP = ("states", "residual", "vocabulary", "heads")
LAYERS = ("prompt", "layer")


class Readout:
    """Turns what a batch captured into variables.

    Attributes:
        edited: Whether something besides the branches may have written to the stream.
        stages: The points within a block at which options are scored, for `decompose`.
        components: The parts that direct attribution has.
    """

    def __init__(
        self, session: Session, keep: Collection[str], basis: Basis | None, *, edited: bool, branches: bool = True
    ) -> None:
        self.session, self.keep, self.basis, self.edited = session, keep, basis, edited
        self.head, wiring = session.head, session.wiring
        self.branches = wiring.branches if branches else []
        self.stages: list[str] = []
        if self.branches and session.groups:
            self.stages = ["translated"] * (self.head.translators is not None) + ["input"] * edited
            self.stages += self.branches[:-1] + ["mlp_alone"] * (wiring.block == "parallel") + ["mlp"] * edited
        linear = self.stages and wiring.supports("direct attribution")
        self.components = self.branches + ["edit"] * edited if linear else []
        self.split = HeadSplit(session) if "heads" in keep else None
        self.all_answered = all(prompt.answer for prompt in session.prompts)

    def request(self) -> Request:
        """What must be captured."""
        sites, layers = self.session.wiring.sites, range(self.session.net.n_layers)
        reads = {"output": Read(sites["output"], layers), "embedding": Read(sites["input"], [0], first=True)}
        names = ["input"] if self.stages and (self.edited or self.session.wiring.block == "post_norm") else []
        if self.stages or "residual" in self.keep:
            names += self.branches
        if self.stages:
            names += [name for name in sites if name.startswith("after_")]
        reads |= {name: Read(sites[name], layers) for name in names}
        if self.split is None:
            return Request(reads)
        return Request(reads | {"z": Read(self.split.suffix("z"), layers)}, observer=self.split.taps)

    def describe(self, frame: xr.Dataset) -> xr.Dataset:
        """The frame of a run with the coordinates that its variables will need."""
        coords = {"stage": self.stages, "component": self.components, "span": self.split.spans if self.split else []}
        frame = frame.assign_coords({name: objects(labels) for name, labels in coords.items() if labels})
        frame = frame.assign_coords(layer=np.arange(self.session.net.n_layers))
        if self.split:
            frame = frame.assign_coords(head=np.arange(self.session.net.model.cfg.n_heads))
            frame.attrs["head_component"] = self.split.component
        sizes = {"stage": len(self.stages), "head": frame.sizes.get("head", 0)}
        frame.attrs["sizes"] = json.dumps(sizes | {"axis": len(self.basis.root) if self.basis else 0})
        if self.basis is None:
            return frame
        frame.attrs |= {"vocabulary_size": self.basis.size, "centered_weights": int(self.basis.is_centered)}
        # On every prompt, since attributes would not show that runs of different models were joined.
        name = "/".join([self.basis.key, frame.attrs["stack"], frame.attrs["lens"]])
        return with_variables(frame, {"basis": (("prompt",), objects([name] * frame.sizes["prompt"]))})

    def bytes_per_prompt(self) -> int:
        """About how much a prompt's variables take."""
        net, n_options = self.session.net, len(self.session.groups)
        vectors = ("states" in self.keep) + ("residual" in self.keep) * (1 + len(self.branches))
        numbers = vectors * net.model.cfg.d_model + n_options * (1 + len(self.stages)) + 28
        numbers += ("vocabulary" in self.keep) * 14 * TOP
        numbers += net.model.cfg.n_heads * (1 + 2 * len(self.split.spans)) if self.split else 0
        return int(4 * numbers * net.n_layers + 200)

    def __call__(self, jobs: Sequence[Job], captured: Captured, frame: xr.Dataset) -> Variables:
        """The variables of one batch, whose rows of the frame are given."""
        head, stream = self.head, captured["output"]
        table, features = self.session.option_table(jobs), head.features(stream)
        found = self._decision(table, head.logits(features[:, -1]))
        if self.session.groups:
            found |= self._scores(table, captured, features)
        if "states" in self.keep and self.basis:
            found |= _states(self.basis, features, head.widen(stream))
        if "residual" in self.keep:
            found["residual"] = ((*LAYERS, "hidden"), stream.float())
            found |= {f"{name}_output": ((*LAYERS, "hidden"), captured[name].float()) for name in self.branches}
        if "vocabulary" in self.keep:
            embedding = head.features(captured["embedding"], -1)
            found |= vocabulary_pass(
                head, self.basis.tokens if self.basis else None, embedding, features, found["top_id"][1]
            )
        variables = {name: (dims, tensor.cpu().numpy()) for name, (dims, tensor) in found.items()}
        if not (finite := np.isfinite(variables["final_lead"][1])).all():
            raise TrajectoryError(
                f"{jobs[int(finite.argmin())].encoded.prompt.name} has NaN or infinite logits. Check the model's head."
            )
        return self._named(variables, frame)

    def _decision(self, table: OptionTable, logits: Float[Tensor, "job vocabulary"]) -> Tensors:
        top = logits.topk(2).values
        is_option = torch.zeros_like(logits).scatter_add_(
            1, table.tokens.flatten(1), table.valid[..., None].expand_as(table.tokens).flatten(1).to(logits.dtype)
        )
        mass = (logits.softmax(-1) * (is_option > 0)).sum(-1).masked_fill(~table.valid[:, 0], torch.nan)
        return {
            "top_id": (("prompt",), logits.argmax(-1)),
            "final_lead": (("prompt",), (top[:, 0] - top[:, 1]).float()),
            "option_mass": (("prompt",), mass.float()),
        }

    def _stage_streams(self, captured: Captured) -> dict[str, Tensor]:
        """The stream at each stage, summed in the model's own precision and order."""
        previous = torch.cat([captured["embedding"], captured["output"][:, :-1]], 1)
        stream = captured.get("input", previous)
        streams = {"translated": previous, "input": stream, "mlp_alone": stream + captured["mlp"]}
        for name in self.branches:
            stream = streams[name] = (
                captured[f"after_{name}"] if f"after_{name}" in captured else stream + captured[name]
            )
        return streams

    def _scores(self, table: OptionTable, captured: Captured, features: Tensor) -> Tensors:
        head, score = self.head, table.scores(features)
        found: Tensors = {
            "score": ((*LAYERS, "option"), score),
            "embedding_score": (("prompt", "option"), table.scores(head.features(captured["embedding"], -1))[:, 0]),
        }
        if not self.stages:
            return found
        streams = self._stage_streams(captured)
        staged = torch.stack([table.scores(head.features(streams[stage])) for stage in self.stages], 2)
        found["stage_score"] = ((*LAYERS, "stage", "option"), staged)
        target, competitor = table.contest(score)
        if self.components:
            final = table.direction(features[:, -1:], target, competitor[:, -1:])
            direction = head.pull_back(final, captured["output"][:, -1:], self.session.net.n_layers - 1)
            terms = [(head.widen(captured[name]) * direction).sum(-1) for name in self.branches]
            if self.edited:
                change = head.widen(captured["output"]) - head.widen(streams["translated"])
                terms.append((change * direction).sum(-1) - sum(terms))
            direct = torch.stack(terms, -1).masked_fill(~table.valid[:, :1, None], torch.nan)
            found["direct_term"] = ((*LAYERS, "component"), direct.float())
        if self.split:
            after = streams[self.split.component]
            direction = head.pull_back(table.direction(head.features(after), target, competitor), after)
            found |= self.split.terms(direction, captured)
        return found

    def _named(self, variables: Variables, frame: xr.Dataset) -> Variables:
        """The part that needs labels and token texts, in NumPy."""
        n, n_layers = frame.sizes["prompt"], self.session.net.n_layers
        top = self._texts(variables.pop("top_id")[1])
        variables["final_token"] = (("prompt",), top)
        margin, start = np.full((n, n_layers), np.nan), np.full((n, 1), np.nan)
        rival = np.full((n, n_layers), "", object)
        if "vocabulary" in self.keep:  # without options, the final top token is followed against all others
            path = variables.pop("token_margin")[1].astype(np.float64)
            margin, start, rival = path[:, 1:], path[:, :1], self._texts(variables.pop("token_rival")[1][:, 1:])
            variables["top_token"] = (variables["top_token_id"][0], self._texts(variables["top_token_id"][1]))
        outcome: Variables = path_variables(margin, start) | {"competitor": (LAYERS, rival)}
        prediction, tied, correct = top, variables["final_lead"][1] == 0, np.full(n, np.nan)
        lead = variables["final_lead"][1]
        if self.session.groups:
            rank, labels, answer = frame["option_rank"].values, frame["option"].values, answer_index(frame)
            for name in variables.keys() & {"score", "embedding_score", "stage_score"}:
                variables[name] = (variables[name][0], by_label(variables[name][1], rank))
            score, has = variables["score"][1], rank.max(1) >= 0
            contest = Contest(score, rank, answer)
            for name, (dims, values) in margin_variables(
                contest, score, variables["embedding_score"][1], labels
            ).items():
                outcome[name] = (dims, np.where(has[:, None], values, outcome[name][1]))
            if self.split:
                terms = step_terms(
                    contest, score, variables["embedding_score"][1], variables["stage_score"][1], self.stages
                )
                variables["head_rest"] = (LAYERS, terms[self.split.component] - variables["head_term"][1].sum(-1))
            prediction = np.where(has, labels[contest.choice], top)
            leaders = (score[:, -1] == np.nan_to_num(score[:, -1], nan=-np.inf).max(1, keepdims=True)).sum(1)
            ranked = np.sort(np.nan_to_num(score[:, -1], nan=float(np.finfo(np.float32).min) / 2))
            lead = np.where(has, ranked[:, -1] - ranked[:, -2], lead)
            tied = np.where(has, leaders > 1, tied)
            correct = np.where(answer >= 0, outcome["margin"][1][:, -1] > 0, np.nan)
        if self.all_answered:
            correct = correct.astype(bool)
        decision = {
            "prediction": prediction,
            "tied": tied,
            "correct": correct,
            "within_noise": lead < self.session.noise,
        }
        return outcome | {name: (("prompt",), values) for name, values in decision.items()} | variables

    def _texts(self, ids: Array) -> Array:
        distinct, inverse = np.unique(ids, return_inverse=True)
        return objects(self.session.tokenizer.decode([int(id)]) for id in distinct)[inverse].reshape(ids.shape)


def _states(basis: Basis, features: Tensor, stream: Tensor) -> Tensors:
    """Compact logits, and the cosines of adjacent layers, which need the bias that updates lose."""
    state, mean = features @ basis.root, features @ basis.mean_row + basis.mean_bias
    with_bias = features @ basis.cross
    energy = state.square().sum(-1) + 2 * with_bias + basis.bias_energy
    dot = (state[:, 1:] * state[:, :-1]).sum(-1) + with_bias[:, 1:] + with_bias[:, :-1] + basis.bias_energy
    raw_energy, raw_dot = energy + basis.size * mean.square(), dot + basis.size * mean[:, 1:] * mean[:, :-1]
    cosines = {
        "hidden_cosine": cosine_similarity(stream[:, 1:], stream[:, :-1], dim=-1),
        "logit_cosine": raw_dot / (raw_energy[:, 1:] * raw_energy[:, :-1]).sqrt(),
        "centered_logit_cosine": dot / (energy[:, 1:] * energy[:, :-1]).sqrt(),
    }
    undefined = torch.full_like(mean[:, :1], torch.nan)
    found: Tensors = {name: (LAYERS, torch.cat([undefined, values], 1)) for name, values in cosines.items()}
    return found | {"state": ((*LAYERS, "axis"), state.float()), "mean_logit": (LAYERS, mean)}
