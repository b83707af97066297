"""Whether the user's hooks count tokens as `trace` does."""

from ...errors import TrajectoryError
from .tokens import Encoder


def require_clear_start(encoder: Encoder) -> None:
    """Refuse to guess for which tokens hooks on the model were written, where its `to_tokens` differs by a BOS."""
    model = encoder.net.model
    if encoder.settings.bos is not None or model.tokenizer is None or not encoder.net.user_hooks():
        return
    theirs = int(model.to_tokens("a")[0, 0])
    ours = encoder.tokenizer.encode("a")[0]
    adds_bos = theirs == model.tokenizer.bos_token_id
    if theirs != ours and (adds_bos or ours == encoder.tokenizer.bos_token_id):
        raise TrajectoryError(
            f"The model has hooks, and its to_tokens adds {'a' if adds_bos else 'no'} BOS token, unlike the tokenizer, "
            f"so a hook on an index could hit another token. Pass bos={adds_bos} for the tokens of to_tokens, or "
            f"bos={not adds_bos} for the tokenizer's."
        )
