"""The variables of a run. Other kinds of result list their own in their `Kind`."""

from typing import NamedTuple


class Variable(NamedTuple):
    """What storage and the analyses must know of a variable.

    Attributes:
        is_large: Whether it is read from a folder only when it is used.
        remedy: How to get it, where a run lacks it.
        needs_all: A dimension of which it needs every entry.
    """

    is_large: bool = False
    remedy: str = ""
    needs_all: str = ""


LINEAR = "a model whose head is linear after one norm: see `tl-trajectory check MODEL`."
_NAMES = {
    """prompt layer option stage component axis hidden rank head span text answer prompt_hash setup_hash within_noise
    input_hash group_hash
    option_rank n_tokens n_cut position basis embedding_score margin drift boundary competitor correct prediction tied
    option_mass table_term mean_logit hidden_cosine logit_cosine centered_logit_cosine final_token final_lead
    top_token_id top_probability entropy kl_to_last head_rest head_direct_term question_start""": Variable(),
    """residual attention_output cross_attention_output mlp_output state_space_output per_layer_input_output
    head_span_term attention_mass""": Variable(is_large=True),
    "state": Variable(True, 'Trace with keep="states".', "axis"),
    "kl top_token": Variable(remedy='Trace with keep=("states", "vocabulary").'),
    "head_term": Variable(remedy='Trace with keep="heads".', needs_all="head"),
    "score": Variable(remedy="Trace prompts that have options."),
    "stage_score": Variable(
        remedy="It needs prompts with options, and the attention and MLP outputs of a model whose parts add up: see "
        "`tl-trajectory check MODEL`.",
        needs_all="stage",
    ),
    "direct_term rescale_term": Variable(remedy=f"For that, trace again, on prompts with options and {LINEAR}"),
}
VARIABLES = {name: variable for names, variable in _NAMES.items() for name in names.split()}
LARGE = frozenset(name for name, variable in VARIABLES.items() if variable.is_large)
MAY_BE_LARGE = (
    "shift",
    "exact_shift",
    "pattern",
    "feature_activation",
    "feature_term",
    "expert_weight",
    "expert_direct_term",
)
# A metadata field with one of these names is stored as ``meta_<name>``.
RESERVED = frozenset(VARIABLES)
# Reserved only in runs that have them, since earlier runs stored such metadata fields under their own names.
RESERVED_FOR_TEXTS = (
    "choice_text choice_tokens choice_characters answer_rank answer_log_probability prediction_id".split()
)
FED_TEXT = "fed_text"
OTHER_REMEDIES = {
    "pattern": 'Trace with keep="patterns".',
    "expert_weight": 'Trace with keep="experts".',
    "expert_direct_term": 'Trace with keep="experts". It needs options of one token each, and a model that '
    'supports "expert terms": see `tl-trajectory check MODEL`.',
    "averaged_score": "Run order_control again.",
}
