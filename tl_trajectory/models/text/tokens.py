"""From prompts to token ids, decision positions and token spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ...errors import TrajectoryError, listing, warn
from ...prompts.prompt import Prompt, without_answer
from ...prompts.spans import span_of
from ...results.schema import Array
from ...work.settings import Settings
from ..loading.origins import plain_tokenizer
from ..network import Network
from .answers import AnswerTokens, Continuation, answer_tokens, continuation, is_scored_whole, room_needed
from .chat import Chat, Rendered
from .option_tokens import Group, OptionTokens
from .seams import Seam, Speller

# A token's id and its characters in the prompt's text; None for one that is not from that text.
Token = tuple[int, tuple[int, int] | None]
OR_FIRST = ', or pass option_tokens="first" to score first tokens alone.'


@dataclass(frozen=True, slots=True)
class Encoded:
    """A prompt's tokens.

    Attributes:
        position: The decision position in the traced stack.
        spans: The range of tokens that each span touches.
        continuations: One for each whole choice, or for the open answer.
        whole_spans: Of a row that is cut from a longer text: the spans that it may have yet to reach. Else None.
        n_new: How many tokens may be generated behind it.
    """

    prompt: Prompt
    ids: Array
    position: int
    spans: dict[str, range]
    n_cut: int = 0
    continuations: tuple[Continuation, ...] = ()
    whole_spans: dict[str, range] | None = None
    n_new: int = 0

    @property
    def longest(self) -> Array:
        """The ids of the prompt's longest pass."""
        return max([self.ids, *(answer.ids for answer in self.continuations)], key=len)

    def span(self, name: str) -> range:
        """The tokens of a span, of which there must be some."""
        span_of(self.prompt, name)
        if not self.spans.get(name):
            raise TrajectoryError(
                f"{self.prompt.name}: span {name!r} has no tokens. It was cut off, or the tokenizer gives no offsets."
            )
        return self.spans[name]


@dataclass(frozen=True)
class FixedIds:
    """Tokens that the model wrote, which are not encoded again. `edges` are the characters between them."""

    ids: Sequence[int]
    edges: Sequence[int]


class Encoder:
    """Tokenises prompts for one model.

    Attributes:
        scores_whole: Whether word options are scored as whole answers. `expect` settles it for a run.
        trims_sources: Whether a text with no answer loses its closing spaces, as the run's prompts do.
    """

    def __init__(self, net: Network, settings: Settings) -> None:
        self.net = net
        self.tokenizer = tokenizer = settings.tokenizer or plain_tokenizer(net.model)
        self.settings = settings
        self.speller = Speller(net, tokenizer)
        self.options = OptionTokens(self.speller, settings.option_tokens)
        self.scores_whole = False
        self.trims_sources = False
        self.limit = settings.max_tokens or net.context
        if net.context and self.limit and self.limit > net.context:
            raise TrajectoryError(f"max_tokens={self.limit} is more than the {net.context} that {net.name} can take.")
        self.chat = Chat(tokenizer, net.name, settings) if settings.chat else None
        for name in ("bos", "eos"):
            if getattr(settings, name) and getattr(tokenizer, f"{name}_token_id") is None:
                raise TrajectoryError(f"{net.name} has no {name.upper()} token. Leave out {name}=True.")
        if net.single_step and settings.position is not None:
            raise TrajectoryError('The decoder is read at its first step. To choose a position, pass stack="encoder".')

    def seam(self, prompt: Prompt) -> Seam:
        seam = self._loose_seam(prompt)
        is_one_token = prompt.answer_kind == "token" and not self.scores_whole
        return self.options.seam(prompt, seam) if is_one_token else seam

    def _loose_seam(self, prompt: Prompt) -> Seam:
        """The seam if all closing spaces move to the answer."""
        if self._obstacle(prompt):  # the answers follow no place in the text, so they are words on their own
            return Seam("", "", prompt.join, 0, runs_on=False)
        if self.net.kind == "encoder":
            before = self._before_the_mask(prompt)
            join = "" if prompt.join is None and not before else prompt.join
            return replace(Seam.after(before, join, runs_on=True), n_moved=0)
        if self.chat and self.chat.cue_start(prompt) == len(prompt.text):
            seam = Seam.after(self.chat.answer, "", self.net.causal)
            return seam if prompt.join is None else replace(seam, gap="", join=prompt.join)
        return Seam.after(prompt.text, prompt.join, self.net.causal)

    def _before_the_mask(self, prompt: Prompt) -> str:
        return prompt.text.partition(self.tokenizer.mask_token)[0]

    def _obstacle(self, prompt: Prompt) -> str:
        """Why this model cannot write a text where the prompt is read; "" if it can."""
        net = self.net
        if net.prefix == "encoder_":
            return 'only the decoder writes. Leave out stack="encoder"'
        if net.kind == "encoder":
            mask = self.tokenizer.mask_token
            return "" if prompt.text.count(mask) == 1 else f"{net.name} writes at a mask. Put one {mask} in it"
        if self.settings.position is not None or self.settings.eos:
            return "follow its last token. Leave out position= and eos="
        return ""

    def groups(self, prompt: Prompt) -> tuple[Group, ...]:
        """The tokens of each option, where options are read at one position."""
        return self.options.groups(prompt, self.seam(prompt)) if prompt.options else ()

    def of_several_tokens(self, prompts: Sequence[Prompt]) -> tuple[Prompt, str] | None:
        """A prompt and its word option that must be scored whole, if there is one."""
        if self.options.one_each:
            return None
        for prompt in prompts:
            is_read_at_one = prompt.answer_kind != "token" or (prompt.first_token and not prompt.is_compact)
            if not is_read_at_one and (words := self.options.of_several_tokens(prompt, self.seam(prompt))):
                return prompt, words[0]
        return None

    def expect(self, prompts: Sequence[Prompt]) -> None:
        """Settle how a run is scored: by whole answers, if any word option has several tokens."""
        found = self.of_several_tokens(prompts)
        if found is None:
            return
        cause = f"{found[0].name} has the option {found[1]!r} of several tokens, so the run has whole answers"
        for prompt in prompts:
            if prompt.word_sets or not prompt.options or (prompt.first_token and not prompt.is_compact):
                raise TrajectoryError(f"{cause}, which {prompt.name} has not. Trace each on its own{OR_FIRST}")
            if obstacle := self._obstacle(prompt):
                raise TrajectoryError(f"{cause}, which {obstacle}{OR_FIRST}")
        self.scores_whole = True

    def expect_sources(self, prompts: Sequence[Prompt]) -> None:
        """Let a source that is a plain text end as these prompts do, so that their last tokens match."""
        spaced = (prompt for prompt in prompts if prompt.text.endswith(" ") and prompt.answer_kind != "none")
        self.trims_sources = any(self.seam(prompt).n_moved for prompt in spaced)

    def require_clear_start(self) -> None:
        """Refuse to guess for which tokens hooks on the model were written, where its `to_tokens` differs by a BOS."""
        model = self.net.model
        if self.settings.bos is not None or model.tokenizer is None or not self.net.user_hooks():
            return
        theirs = int(model.to_tokens("a")[0, 0])
        ours = self.tokenizer.encode("a")[0]
        adds_bos = theirs == model.tokenizer.bos_token_id
        if theirs != ours and (adds_bos or ours == self.tokenizer.bos_token_id):
            raise TrajectoryError(
                f"The model has hooks, and its to_tokens adds {'a' if adds_bos else 'no'} BOS token, unlike the "
                f"tokenizer, so a hook on an index could hit another token. Pass bos={adds_bos} for the tokens of "
                f"to_tokens, or bos={not adds_bos} for the tokenizer's."
            )

    def encode_all(self, prompts: Sequence[Prompt]) -> list[Encoded]:
        """The tokens of the prompts that are kept. Warns of any that are left out or cut."""
        kept = []
        left_out = []
        for prompt in prompts:
            tokens, answers = self.tokens_of(prompt)
            length = len(tokens) + room_needed(self.net, answers)
            if self.settings.too_long == "skip" and self.limit and length > self.limit:
                left_out.append(str(prompt.id))
            else:
                kept.append(self._fitted(prompt, tokens, answers))
        if not kept:
            raise TrajectoryError(f"Every prompt is longer than {self.limit} tokens, so none is left.")
        if left_out:
            warn(f"{len(left_out)} prompt(s) of more than {self.limit} tokens are left out: {listing(left_out)}.")
        if cut := [encoded.prompt.id for encoded in kept if encoded.n_cut]:
            warn(f"{len(cut)} prompt(s) are cut to {self.limit} tokens: {listing(cut)}.")
        nominal = None if self.limit else getattr(self.net.config, "n_positions", None)
        if nominal and (long := [encoded.prompt.id for encoded in kept if len(encoded.ids) > nominal]):
            warn(
                f"{len(long)} prompt(s) exceed the {nominal} tokens that {self.net.name} declares: {listing(long)}. "
                "Its positions are relative, so they run whole; max_tokens= sets a limit."
            )
        return kept

    def encode(self, prompt: Prompt, whole: bool = False) -> Encoded:
        """One prompt's tokens; with `whole`, however many they are."""
        rendered = self._render(prompt)
        if self.trims_sources and prompt.answer_kind == "none":
            rendered = replace(rendered, text=rendered.text.rstrip(" "))
        return self._fitted(prompt, *self.tokens_of(prompt, rendered), whole)

    def rows_of(self, prompts: Sequence[Prompt], row_tokens: int | None) -> list[Encoded]:
        """For a decoder, a text without options is split into rows of this length, each of which opens with any BOS."""
        rows = []
        for prompt in prompts:
            bare = without_answer(prompt)
            if row_tokens is None or prompt.options or self.chat or not self.net.causal:
                rows.append(self.encode(bare))
                continue
            ids = self.encode(bare, whole=True).ids
            opening = ids[: int(ids[0] == self.tokenizer.bos_token_id)]
            length = min(row_tokens, self.limit or row_tokens) - len(opening)
            if not length:
                raise TrajectoryError(f"{self.limit} tokens leave no room for the text of {prompt.name}.")
            for start in range(len(opening), len(ids), length):
                row = np.concatenate([opening, ids[start : start + length]])
                rows.append(Encoded(bare, row, len(row) - 1, {}))
        return rows

    def with_whole_options(self, encoded: Encoded) -> Encoded:
        """Tokens that were made to be read at one position, with a pass for each whole option."""
        prompt = encoded.prompt
        seam = self.options.seam(prompt, self._loose_seam(prompt))
        answers = answer_tokens(self.speller, prompt, prompt.text[: len(prompt.text) - seam.n_moved], seam)
        if self.limit and len(encoded.ids) + room_needed(self.net, answers) > self.limit:
            raise TrajectoryError(f"{self.limit} tokens leave no room for the options of {prompt.name}. Shorten it.")
        n_closing = int(self.net.single_step and encoded.ids[-1] == self.tokenizer.eos_token_id)
        return self._with_answers(encoded, answers, n_closing)

    def encode_rendered(self, prompt: Prompt, rendered: Rendered, fixed: FixedIds | None = None) -> Encoded:
        """The tokens of a prompt that is in its template already, and of which a part may have its ids already."""
        return self._fitted(prompt, *self.tokens_of(prompt, rendered, fixed))

    def _around(self, text: str, fixed: FixedIds) -> list[Token]:
        """The text before the fixed ids and that after them are each tokenised alone."""
        before = self._split(text[: fixed.edges[0]], special=not self.chat)
        start = fixed.edges[-1]
        # After a last character, so that no tokenizer takes what follows for the start of a text.
        anchor = self._split(text[start - 1 : start], special=False)
        anchored = self._split(text[start - 1 :], special=False)
        is_clean = [id for id, _ in anchored[: len(anchor)]] == [id for id, _ in anchor]
        after = anchored[len(anchor) :] if is_clean else self._split(text[start:], special=False)
        shift = start - 1 if is_clean else start
        moved = [(id, span and (span[0] + shift, span[1] + shift)) for id, span in after]
        fixed_tokens: list[Token] = list(zip(fixed.ids, pairwise(fixed.edges), strict=True))
        return [*before, *fixed_tokens, *moved]

    def _split(self, text: str, special: bool) -> list[Token]:
        fast = getattr(self.tokenizer, "is_fast", False)
        encoding = self.tokenizer(
            text,
            add_special_tokens=special,
            return_offsets_mapping=fast,
            return_special_tokens_mask=True,
            verbose=False,
        )
        ids = encoding["input_ids"]
        offsets = encoding["offset_mapping"] if fast else [(0, 0)] * len(ids)
        tokens: list[Token] = []
        for id, added, (start, end) in zip(ids, encoding["special_tokens_mask"], offsets, strict=True):
            # Space before a word belongs to no span in particular, so a token starts at its content.
            if content := text[start:end].lstrip():
                start = end - len(content)
            tokens.append((id, None if added and start == end else (start, end)))
        return tokens

    def tokens_of(
        self, prompt: Prompt, rendered: Rendered | None = None, fixed: FixedIds | None = None
    ) -> tuple[list[Token], list[AnswerTokens]]:
        """The tokens of the prompt's text, and those of any answers that are scored whole."""
        rendered = rendered or self._render(prompt)
        if prompt.answer_kind == "none":
            return self._context(prompt, rendered, fixed), []
        seam = self.seam(prompt)
        rendered = replace(rendered, text=rendered.text[: len(rendered.text) - seam.n_moved])
        answers = []
        if is_scored_whole(prompt) or self.scores_whole:
            if obstacle := self._obstacle(prompt):
                raise TrajectoryError(f"{prompt.name} has {prompt.answer_kind} answers, which {obstacle}.")
            context = self._before_the_mask(prompt).rstrip(" ") if self.net.kind == "encoder" else rendered.text
            answers = answer_tokens(self.speller, prompt, context, seam)
        return self._context(prompt, rendered, fixed), answers

    def _render(self, prompt: Prompt) -> Rendered:
        if prompt.is_chat and not self.chat:
            raise TrajectoryError(f"{prompt.name} is a conversation, so it needs the chat template. Pass chat=True.")
        return self.chat.render(prompt) if self.chat else Rendered.as_it_is(prompt.text)

    def _context(self, prompt: Prompt, rendered: Rendered, fixed: FixedIds | None) -> list[Token]:
        settings = self.settings
        bos = self.tokenizer.bos_token_id
        eos = self.tokenizer.eos_token_id
        if not rendered.text and not prompt.ending:
            return [(eos if bos is None else bos, None)]
        tokens = self._around(rendered.text, fixed) if fixed else self._split(rendered.text, special=not self.chat)
        if self.chat:
            tokens = [(id, span and rendered.in_prompt(*span)) for id, span in tokens]
        if rendered.text and all(span is None for _, span in tokens):
            raise TrajectoryError(f"{prompt.name} has no tokens under this tokenizer. Give it text or leave it out.")
        if len(tokens) > 1 and tokens[0] == (bos, None) and (tokens[1][0] == bos or settings.bos is False):
            tokens = tokens[1:]
        if settings.bos and not (tokens and tokens[0][0] == bos):
            tokens.insert(0, (bos, None))
        if settings.eos and tokens[-1][0] != eos:
            tokens.append((eos, None))
        return tokens

    def _fitted(self, prompt: Prompt, tokens: list[Token], answers: list[AnswerTokens], whole: bool = False) -> Encoded:
        length = len(tokens) + room_needed(self.net, answers)
        excess = max(0, length - self.limit) if self.limit and not whole else 0
        if excess:
            if not self.settings.too_long.startswith("cut"):
                skip = '"skip" to leave it out' if self.settings.too_long == "error" else "remove it: it is not skipped"
                raise TrajectoryError(
                    f"{prompt.name} has {length} tokens, but the limit is {self.limit}. "
                    f'Pass too_long="cut" to cut it from the left, or {skip}.'
                )
            of_the_text = [i for i, (_, span) in enumerate(tokens) if span is not None]
            if excess >= len(of_the_text):
                raise TrajectoryError(f"{self.limit} tokens leave no room for the text of {prompt.name}.")
            gone = set(of_the_text[:excess] if self.settings.too_long == "cut" else of_the_text[-excess:])
            if self.net.kind == "encoder" and any(tokens[i][0] == self.tokenizer.mask_token_id for i in gone):
                raise TrajectoryError(f"Cutting {prompt.name} would remove its mask token. Shorten it yourself.")
            tokens = [token for i, token in enumerate(tokens) if i not in gone]
        ids = np.array([id for id, _ in tokens], np.int32)
        if (highest := int(ids.max(initial=0))) >= self.net.model.cfg.d_vocab:
            raise TrajectoryError(
                f"{prompt.name} has the token {self.tokenizer.decode([highest])!r}, for which {self.net.name} has no "
                "embedding. Pass the tokenizer= with which it was trained."
            )
        encoded = self.placed(prompt, ids, token_spans(prompt, tokens), excess)
        if not answers:
            return encoded
        n_closing = int(len(ids) > 0 and tokens[-1] == (self.tokenizer.eos_token_id, None))
        return self._with_answers(encoded, answers, n_closing)

    def _with_answers(self, encoded: Encoded, answers: list[AnswerTokens], n_closing: int) -> Encoded:
        passes = tuple(continuation(self.net, encoded.ids, encoded.position, n_closing, answer) for answer in answers)
        if not len(encoded.ids):  # the blank opens the text, so the first token that is fed stands for the context
            encoded = replace(encoded, ids=passes[0].ids[:1], position=0)
        return replace(encoded, continuations=passes)

    def placed(self, prompt: Prompt, ids: Array, spans: dict[str, range], n_cut: int = 0) -> Encoded:
        """Find the decision position."""
        asked = self.settings.position
        if isinstance(asked, str):
            position = Encoded(prompt, ids, 0, spans).span(asked)[-1]
        elif asked is not None:
            if not -len(ids) <= asked < len(ids):
                raise TrajectoryError(f"position={asked} is out of range: {prompt.name} has {len(ids)} tokens.")
            position = int(asked % len(ids))
        elif self.net.kind == "encoder":
            masks = np.flatnonzero(ids == self.tokenizer.mask_token_id)
            if len(masks) > 1:
                raise TrajectoryError(f"{prompt.name} has {len(masks)} mask tokens. Choose one with position=.")
            position = int(masks[0]) if len(masks) else 0
        else:
            position = self.net.n_positions(len(ids)) - 1
        return Encoded(prompt, ids, position, spans, n_cut)


def token_spans(prompt: Prompt, tokens: list[Token]) -> dict[str, range]:
    """The tokens that each of a prompt's spans touches."""
    if not prompt.spans:
        return {}
    of_the_text = [(position, *span) for position, (_, span) in enumerate(tokens) if span]
    index, starts, ends = zip(*of_the_text, strict=True)
    spans = {}
    for name, (start, end) in prompt.spans.items():
        first = bisect_right(ends, start)
        last = bisect_left(starts, end) - 1
        spans[name] = range(index[first], index[last] + 1) if first <= last else range(0)
    return spans
