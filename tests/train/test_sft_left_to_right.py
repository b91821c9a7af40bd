"""Left-to-right examples of a diffusion model: what they score, what they cannot see, and which runs have them."""

import json

import numpy as np
import pytest
import torch
from helpers import CPU, random_model, read_json
from pytest import approx

from nanochat.checkpoint import catalog
from nanochat.data import conversation
from nanochat.data.tokenizer import Tokenizer
from nanochat.model.gpt import IGNORE
from nanochat.objectives.batch import hidden_states
from nanochat.train.chat_loader import ChatLoader
from scripts import chat_sft

BYTES = Tokenizer.train([""], 265)
WITH_AND_WITHOUT_SHIFT = pytest.mark.parametrize("shift", [False, True])


def talk(*turns):
    """Anything of the form <<a=b>> in a reply is a call."""
    messages = []
    for question, reply in zip(turns[::2], turns[1::2], strict=True):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": conversation.split_calls(reply)})
    return messages


def one_row(model, conversations, length=96):
    loader = ChatLoader(conversations, model.objective, BYTES, (1, length), 0, CPU, True, left_to_right_share=1.0)
    [batch] = next(loader)
    return batch


@torch.no_grad()
def predictions(model, conversations):
    """(n, V) logits of the scored tokens, in their order in the row."""
    batch = one_row(model, conversations)
    return model.network.logits(hidden_states(model.network, batch))[batch.weights > 0]


@WITH_AND_WITHOUT_SHIFT
def test_every_token_of_the_assistants_is_scored_once_and_no_other(shift):
    messages = talk("UU", "ab<<c=OO>>d", "UU", "ef")
    batch = one_row(random_model("diffusion", 265, shift=shift), [messages])
    tokens, loss_mask = conversation.render(BYTES, messages)
    written = np.compress(loss_mask, tokens).tolist()
    assert batch.targets[batch.targets != IGNORE].tolist() == written
    assert batch.weights.sum() == batch.n_tokens == len(written)
    assert (batch.inputs == 265).sum() == (0 if shift else len(written))


@WITH_AND_WITHOUT_SHIFT
@pytest.mark.parametrize(
    ("changed", "n_unaffected"),
    [
        (talk("q", "aX<<c=O>>d", "r", "ef"), 2),  # the token itself
        (talk("q", "ab<<c=X>>d", "r", "ef"), 5),  # the calculator's output, until the call has ended
        (talk("q", "ab<<c=O>>d and on", "r", "ef"), 7),  # the reply's length
        (talk("q", "ab<<c=O>>d", "X", "ef"), 7),  # a later turn
    ],
)
def test_a_prediction_depends_on_all_before_it_and_nothing_after(shift, changed, n_unaffected):
    model = random_model("diffusion", 265, seq_len=96, layers=3, shift=shift)
    before = predictions(model, [talk("q", "ab<<c=O>>d", "r", "ef")])
    after = predictions(model, [changed])
    torch.testing.assert_close(after[:n_unaffected], before[:n_unaffected], atol=1e-4, rtol=1e-4)
    assert (after[n_unaffected] - before[n_unaffected]).abs().max() > 1e-2


@WITH_AND_WITHOUT_SHIFT
def test_conversations_in_a_row_cannot_see_each_other(shift):
    model = random_model("diffusion", 265, shift=shift)  # with attention windows too
    conversations = [talk("q" * n, "reply"[:n]) for n in (5, 3, 1)]  # the longest is packed first
    alone = torch.cat([predictions(model, [messages]) for messages in conversations])
    torch.testing.assert_close(predictions(model, conversations), alone, atol=2e-3, rtol=1e-4)


@WITH_AND_WITHOUT_SHIFT
@torch.no_grad()
def test_each_token_is_predicted_where_decoding_reads_it(shift):
    """With one layer a key depends only on its token and the one before, so the two passes must agree exactly."""
    model = random_model("diffusion", 265, seq_len=96, layers=1, shift=shift)
    network = model.network
    messages = talk("q", "ab<<c=O>>d", "r", "ef")
    tokens, loss_mask = conversation.render(BYTES, messages)
    for position, logits in zip(np.flatnonzero(loss_mask), predictions(model, [messages]), strict=True):
        text = torch.tensor([tokens[:position] + ([] if shift else [265])])
        hidden = network.hidden(text, network.attention_metadata(text.size(1), causal=False))
        torch.testing.assert_close(logits, network.logits(hidden)[0, -1], atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(("shift", "n_scored"), [(False, 14), (True, 28)])
def test_a_long_conversation_is_cut_to_fill_the_row(shift, n_scored):
    batch = one_row(random_model("diffusion", 265, shift=shift), [talk("q", "a" * 500)], length=32)
    assert batch.n_tokens == n_scored


def test_the_share_is_of_the_conversations():
    objective = random_model("diffusion", 265).objective
    loader = ChatLoader(500 * [talk("q", "a")], objective, BYTES, (1, 64), 0, CPU, True, left_to_right_share=0.8)
    n_streams = 0
    for [batch] in loader.epoch():
        n_streams += int(((batch.inputs == BYTES.bos) & (batch.segments.groups == 0)).sum())
    assert n_streams / 500 == approx(0.8, abs=0.05)


@pytest.fixture
def flags(chatty):
    return [f"--data={chatty / 'chat' / 'train.jsonl'}", "--eval-tokens=256", "--num-iterations=2", "--save-every=1"]


@pytest.mark.parametrize("began_with", [[], ["--left-to-right-share=0"]])
def test_a_run_resumes_with_the_share_that_it_began_with(flags, began_with):
    flags = ["--model-tag=diffusion-d2", *flags]
    chat_sft.main([*flags, *began_with, "--overwrite"])
    last = catalog.find("sft/diffusion-d2")
    assert last.meta["user_config"]["left_to_right_share"] == (0 if began_with else 0.5)
    unbroken = last.digest
    last.delete()
    if began_with:  # as in the files of a release that had only windows
        path = catalog.find("sft/diffusion-d2").meta_path
        meta = read_json(path)
        del meta["user_config"]["left_to_right_share"]
        path.write_text(json.dumps(meta))
    with pytest.raises(SystemExit, match="--left-to-right-share was 0.. and is now 0.3"):
        chat_sft.main([*flags, "--resume", "--left-to-right-share=0.3"])
    chat_sft.main([*flags, "--resume"])
    assert catalog.find("sft/diffusion-d2").digest == unbroken


def test_other_objectives_refuse_a_share(flags):
    with pytest.raises(SystemExit, match="is for masked diffusion"):
        chat_sft.main(["--model-tag=d2", *flags, "--overwrite", "--left-to-right-share=0.5"])
