"""How a block model writes several tokens a pass: it drafts them, and in the speculative mode checks the draft.

The clean stream always chooses a block's first token. A check feeds the draft, and draws the token after each drafted
one with the noise that the causal mode would use there. Those choices stand, up to the first that differs from the
draft. So the text is the causal mode's, however good or bad the draft is.

Without a draft head, the denoiser drafts in a pass of its own. With one, each pass checks a draft, and the head writes
the next from the state at which the check ended. It drafts better if a block of masks follows that token. Where a wide
pass is cheap, every checked token gets one, as in TiDAR. Elsewhere only the last does, if it is likely to count.

    a   b   c      a is final, and b and c are drafted
    |   |   `- M M M M
    |   `- M M M M
    `- M M M M
"""

from nanochat.inference.sampling import SampledToken
from nanochat.inference.sequence import MOST_BRANCHES, DraftInput, ForwardInput, SequenceState, Window
from nanochat.model.cache import WIDEST_GRAPH
from nanochat.objectives.mdlm_scoring import Denoiser

SHORT_DRAFT = 4  # tokens. On prose, a further one is accepted too seldom to repay its step of the head.
LONG_DRAFT = MOST_BRANCHES - 1  # for a predictable text,
PREDICTABLE = 4  # which is one that has made more tokens a check than this so far


def _block_size(denoiser: Denoiser) -> int:
    assert denoiser.block_size
    return denoiser.block_size


def _slot_outputs(denoiser: Denoiser, first_mask: int, count: int) -> list[int]:
    """Where the outputs for a block's tokens 1 ... `count` are, among a pass's tokens."""
    first = first_mask if denoiser.shift else first_mask + 1
    return list(range(first, first + count))


def _is_too_costly(state: SequenceState) -> bool:
    """Whether the auto mode does without drafts, because rejected tokens would cost more than passes do."""
    return state.request.sampling.mode == "auto" and state.cheap_tokens <= SHORT_DRAFT


def _is_predictable(state: SequenceState) -> bool:
    n_checks = state.passes - 1  # the first pass read the prompt
    return len(state.tokens) - state.drafted > PREDICTABLE * n_checks


# The passes


def checking_input(state: SequenceState) -> ForwardInput:
    """The clean stream's choice after the last final token, and after each drafted one."""
    prompt = state.request.prompt
    first = len(state.tokens) - state.drafted - 1
    stop = len(state.tokens)
    if state.drafted and (state.tokens[-1] in state.end_tokens or state.room == 0):
        stop -= 1  # nothing can follow the last drafted token
    fed = range(first, stop)
    positions = [len(prompt) + position for position in fed]
    return ForwardInput(prompt + state.tokens[:stop], positions, predicts=[position + 1 for position in fed])


def with_masks(denoiser: Denoiser, state: SequenceState, checking: ForwardInput) -> ForwardInput:
    """The same pass, with a block of masks for the head after each checked token where that is worthwhile."""
    size = _block_size(denoiser)
    if _is_too_costly(state):
        return checking
    if MOST_BRANCHES * (1 + size) <= min(state.cheap_tokens, WIDEST_GRAPH):
        followed = checking.positions
    elif not state.drafted or _is_predictable(state):  # the check is sure, or likely, to end at its last token
        followed = checking.positions[-1:]
    else:
        return checking
    masks = [denoiser.mask_id] * (size * len(followed))
    branches = [position + 1 for position in followed]
    return checking._replace(tokens=checking.tokens + masks, noisy=len(masks), branches=branches)


def denoiser_drafting_input(denoiser: Denoiser, state: SequenceState) -> ForwardInput:
    """Without a head: the clean stream chooses a token, and the denoiser drafts the rest of its block."""
    size = _block_size(denoiser)
    text = state.request.prompt + state.tokens
    start = len(state.tokens)
    predicts = list(range(start, start + min(size, state.room)))
    positions = [len(text) - 1, *_slot_outputs(denoiser, len(text), len(predicts) - 1)]
    return ForwardInput(text + [denoiser.mask_id] * size, positions, predicts, noisy=size)


# Their results


def accept(state: SequenceState, choices: list[SampledToken]) -> int:
    """Write a check's choices, up to the first that differs from the draft. Returns the index of the last written."""
    first_drafted = len(state.tokens) - state.drafted
    draft = state.tokens[first_drafted:]
    del state.tokens[first_drafted:]
    state.drafted = 0
    state.window = None
    for index, choice in enumerate(choices):
        state.append(choice.token, choice.confidence)
        if index == len(draft) or draft[index] != choice.token:
            state.rejected = draft[index:]
            break
    return index


def draft_length(denoiser: Denoiser, state: SequenceState) -> int:
    """How many tokens the head is to draft after a pass. It has learned no more than the rest of a block."""
    rest_of_block = _block_size(denoiser) - 1
    if state.request.sampling.mode == "parallel":
        return rest_of_block
    if _is_too_costly(state):
        return 0
    return min(LONG_DRAFT if _is_predictable(state) else SHORT_DRAFT, rest_of_block)


def head_input(denoiser: Denoiser, state: SequenceState, last_choice: int) -> DraftInput | None:
    """What the head drafts from, after the pass whose output number `last_choice` chose the response's last token."""
    count = min(draft_length(denoiser, state), state.room)
    if count == 0 or state.tokens[-1] in state.end_tokens:
        return None
    last_pass = state.pending_input
    assert last_pass
    clean_output = last_pass.positions[last_choice]
    slots = [clean_output] * count
    if clean_output + 1 in last_pass.branches:
        branch = last_pass.branches.index(clean_output + 1)
        first_mask = len(last_pass.tokens) - last_pass.noisy + branch * _block_size(denoiser)
        slots = _slot_outputs(denoiser, first_mask, count)
    start = len(state.tokens)
    return DraftInput([clean_output, *slots], predicts=list(range(start, start + count)))


def write(state: SequenceState, drafted: list[SampledToken]) -> int:
    """Append these tokens up to the first end token. Returns how many that is."""
    start = len(state.tokens)
    for each in drafted:
        if state.tokens[-1] in state.end_tokens:
            break
        state.append(each.token, each.confidence)
    return len(state.tokens) - start


def propose(state: SequenceState, drafted: list[SampledToken]) -> None:
    """The same, as a draft that the next pass is to check."""
    state.commit_prefix()
    state.drafted = write(state, drafted)
    if state.drafted:
        state.window = Window(list(range(state.committed, len(state.tokens))))
