"""RL: its loss is that of the distribution that it samples, and it learns."""

import json
import signal
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from helpers import metrics, random_model
from pytest import approx

from nanochat.checkpoint import catalog
from nanochat.evals import chat
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import GenerationRequest, Tool, Update
from nanochat.train.reinforcement import Policy, Reinforcement, weighted_requests
from scripts import chat_rl
from tasks import graded


def actor_of(objective):
    model = random_model(objective, vocab_size=4)
    return model.causal_stream or model


@pytest.mark.parametrize("objective", ["ar", "diffusion", "block"])
def test_the_policy_scores_the_distribution_that_it_samples(objective):
    actor = actor_of(objective)
    sampling = SamplingParams(2.0, top_k=3, **actor.objective.exact_decoding)
    policy = Policy(actor, sampling)
    prompt = [1, 2]
    n_samples = 1500
    tool = Tool(3, lambda tokens: [1])
    requests = [
        GenerationRequest(prompt, 3, replace(sampling, seed=seed), stop=[0], tool=tool) for seed in range(n_samples)
    ]
    samples_by_text = defaultdict(list)
    for sample in actor.generate(requests):
        samples_by_text[tuple(sample.tokens)].append(sample)
    assert len(samples_by_text) > 5

    probabilities = []
    for samples in samples_by_text.values():
        batch = weighted_requests(actor, prompt, samples[0], 1.0, 99, np.random.default_rng(0))
        probabilities.append(np.exp(-policy.loss(batch).item()))
    frequencies = [len(samples) / n_samples for samples in samples_by_text.values()]
    assert probabilities == approx(frequencies, abs=0.035)
    assert sum(probabilities) == approx(1, abs=0.01)

    # Training takes the loss a micro-batch at a time.
    loss_in_parts = sum(policy.loss(part).item() for part in policy.micro_batches(batch))
    assert loss_in_parts == approx(-np.log(probabilities[-1]), abs=1e-6)


def test_a_sample_of_positions_has_the_whole_gradients_mean():
    actor = actor_of("diffusion")
    rng = np.random.default_rng(0)
    sample = Update(0, [], [1, 2, 1, 3, 2], 0, 0, "stop", end=0, forced=[2])
    whole = weighted_requests(actor, [1], sample, 0.5, 99, rng)
    assert whole.n_tokens == 5
    assert [request.targets[0] for request in whole.requests] == [1, 2, 3, 2, 0]

    total_weights = np.zeros(30)  # by position
    for _ in range(2000):
        part = weighted_requests(actor, [1], sample, 0.5, 2, rng)
        assert len(part.requests) == 2
        np.add.at(total_weights, [request.positions[0] for request in part.requests], np.concatenate(part.weights))
    assert total_weights[1:7] / 2000 == approx([0.5, 0.5, 0, 0.5, 0.5, 0.5], abs=0.04)


@pytest.mark.parametrize("tag", ["d2", "diffusion-d2", "block-d2"])
def test_rl_raises_its_reward_and_resumes_bit_for_bit(chatty, tmp_path, monkeypatch, tag):
    questions = tmp_path / "q.jsonl"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1"}]
    questions.write_text(json.dumps({"messages": messages}))
    flags = ["-g", tag, f"--data={questions}", f"--val-data={questions}", "--examples-per-step=1", "--num-epochs=8"]
    flags += ["--max-new-tokens=2", "--top-k=0", "--init-lr-frac=1", "--device-batch-size=16", "--unembedding-lr=0.02"]
    # A barely trained model sometimes begins with a space.
    monkeypatch.setattr(graded, "is_same_answer", lambda right_reply, reply: reply.startswith(" "))

    def rewards():
        return [line.get("reward") for line in metrics(chatty, tag, "rl")]

    chat_rl.main([*flags, "--resume"])
    unbroken_rewards = rewards()
    unbroken_weights = catalog.find(f"rl/{tag}").digest
    assert np.mean(unbroken_rewards[-4:-1]) > np.mean(unbroken_rewards[:2]) + 0.2

    answer = chat.answer

    def interrupt_in_step_3(engine, task, numbers, config):
        if numbers == [3]:
            signal.raise_signal(signal.SIGINT)
        return answer(engine, task, numbers, config)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(chat, "answer", interrupt_in_step_3)
        chat_rl.main([*flags, "--overwrite"])
    assert 0 < catalog.find(f"rl/{tag}").step < 8
    chat_rl.main([*flags, "--resume"])
    assert rewards() == unbroken_rewards
    assert catalog.find(f"rl/{tag}").digest == unbroken_weights


def test_the_draft_head_follows_the_policy_and_does_not_change_it(chatty, tmp_path, monkeypatch):
    questions = tmp_path / "q.jsonl"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1"}]
    questions.write_text(json.dumps({"messages": messages}))
    flags = ["-g", "block-d2", f"--data={questions}", f"--val-data={questions}", "--examples-per-step=1"]
    flags += ["--num-epochs=3", "--max-new-tokens=12", "--top-k=0", "--eval-every=-1", "--overwrite"]
    monkeypatch.setattr(graded, "is_same_answer", lambda right_reply, reply: len(reply) % 2 == 0)

    chat_rl.main(flags)
    with_upkeep = {name: weight.clone() for name, weight in catalog.find("rl/block-d2").weights().items()}
    monkeypatch.setattr(Reinforcement, "_head_batch", lambda *arguments: None)
    chat_rl.main(flags)
    without = catalog.find("rl/block-d2").weights()
    differing = {name for name in without if not without[name].equal(with_upkeep[name])}
    assert differing == {name for name in without if name.startswith("draft_head.")} != set()
    assert not without["lm_head.weight"].equal(catalog.find("sft/block-d2").weights()["lm_head.weight"])
