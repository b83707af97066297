"""One pass of one batch through the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..errors import TrajectoryError
from ..models.network import Network
from ..models.unembedding import Unembedding
from ..models.wiring.capabilities import CheckFailed, Wiring, expect_equal
from ..models.wiring.hooks import Tap, replaced_forwards, stop
from ..models.wiring.sites import OTHER, Site
from .layouts.batches import Batch, Kept
from .layouts.depth import birth_taps, block_forwards, must_run
from .reading import LAST, Captured, Read, reading_taps, require_fired, watching_taps
from .rewiring import rewiring_taps
from .writing import patch_taps, skip_taps


@dataclass(frozen=True)
class Pass:
    """What is the same for all batches of some work.

    Attributes:
        last: The last block that runs.
        bypasses: Whether a skipped block is left out, and not run and undone.
        to_the_end: Whether the model's own unembedding runs too, for the sake of the user's hooks on it.
    """

    net: Network
    wiring: Wiring
    last: int
    bypasses: bool
    to_the_end: bool

    def run(
        self,
        batch: Batch,
        reads: Mapping[str, Read],
        *,
        trunk: Kept | None = None,
        keep: Collection[int] = (),
        watched: Sequence[Site] = (),
    ) -> Captured:
        """Run branches of `trunk`, or a trunk that keeps the outputs of the blocks `keep`. It also reads `LAST`."""
        net = self.net
        sites = self.wiring.sites
        skipped = batch.jobs[0].effects.skipped
        layers = range(self.last + 1)
        idle = {*(skipped if self.bypasses else ()), *range(batch.starts[0])} - must_run(net, self.wiring)
        running = [layer for layer in layers if layer not in idle]
        last_output = sites.at("output", self.last)
        reads = {**reads, LAST: Read([last_output])}
        captured = Captured(batch.members, batch.cells.places, skipped, batch.cells.index.pick)
        layout_taps, inputs = batch.prepare(running)
        traced_ids = inputs.get("decoder_input_ids", batch.ids)
        edits = patch_taps(batch.placements, captured.uncalled)
        before_reads, after_reads = rewiring_taps(batch.placements)
        undoing = skip_taps(self.wiring, skipped.intersection(running))
        # Hooks that stand in for the model's own work come first, so that all others see their results.
        taps = [
            *(tap for tap in [*layout_taps, *undoing] if tap.first),
            *(birth_taps(self.wiring, batch, trunk) if trunk else ()),
            *(Tap(sites.at("output", layer).point, partial(batch.keep_output, layer), first=True) for layer in keep),
            *edits,
            *before_reads,
            *watching_taps(watched, captured),
            *(tap for tap in undoing if not tap.first),
            *reading_taps(reads, batch.cells, captured, traced_ids),
            *after_reads,
            *(tap for tap in layout_taps if not tap.first),
            *(() if self.to_the_end else [Tap(last_output.point, stop)]),
        ]
        reads_others = any(site.component == OTHER for read in reads.values() for site in read.sites)
        reads_last = bool((batch.cells.columns == traced_ids.shape[1] - 1).all()) and not reads_others
        with replaced_forwards(block_forwards(net, self.wiring, batch, running, layers)):
            logits = net.forward(batch.ids, taps, last_only=reads_last and self.to_the_end, **inputs)
        require_fired(reads, captured)
        if logits is not None and net.prefix != "encoder_" and self.last == net.n_layers - 1:
            own_logits = logits[batch.cells.rows.tolist(), -1] if reads_last else batch.cells.index.pick(logits)
            self._require_own_logits(captured.values[LAST][self.last], own_logits)
        return captured

    def _require_own_logits(self, stream: Tensor, logits: Tensor) -> None:
        """Refuse hooks of the user's that change the logits behind the readout's back."""
        unembedding = Unembedding.of(self.net)
        expected = unembedding.logits(unembedding.features(stream))
        try:
            expect_equal(self.net, expected, logits, "A hook after the last block changes the logits")
        except CheckFailed as error:
            raise TrajectoryError(f"{error}, which no layer can show. Move it to the last block.") from None
