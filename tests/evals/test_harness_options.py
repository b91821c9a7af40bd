"""What lm-evaluation-harness can ask of a model is applied or refused. The real harness runs local task files."""

import functools
import json
import shutil

import numpy as np
import pytest
from helpers import unpack_base_dir
from pytest import approx
from release_cases import FIXTURES

import nanochat
from nanochat import UserError, lists
from nanochat.data.conversation import reply_prompt
from nanochat.inference.scoring import Scoring, Span
from scripts import lm_eval as command

lm_eval = pytest.importorskip("lm_eval", reason="needs the lm-eval extra")

QUESTIONS = ["Who has a fox?", "What is 47 times 23?", "Tell me about Mia.<|user_end|>"]
CHOICES = ["Mia", "Ben has"]
WRITING = {"output_type": "generate_until", "doc_to_target": "answer"}
CHOOSING = {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": 0}
GREEDY = {"until": [], "max_gen_toks": 12, "do_sample": False}
TASKS = {
    "write": WRITING | {"generation_kwargs": GREEDY},
    "sample": WRITING | {"generation_kwargs": {"until": [], "max_gen_toks": 12, "temperature": 2}, "repeats": 3},
    "warm": WRITING | {"generation_kwargs": GREEDY | {"do_sample": True, "temperature": 2}},
    "prefixed": WRITING | {"generation_kwargs": GREEDY, "gen_prefix": "Ben"},
    "choose": CHOOSING,
    "choose_prefixed": CHOOSING | {"gen_prefix": "Ben"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A base directory of small trained models, which also holds the task files."""
    folder = unpack_base_dir(FIXTURES, tmp_path_factory.mktemp("harness"))
    rows = [json.dumps({"question": question, "answer": "Ben."}) for question in QUESTIONS]
    (folder / "items.jsonl").write_text("\n".join(rows))
    data = {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "hf")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    (folder / "tasks").mkdir()
    for name, fields in TASKS.items():
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **fields}))
    return folder


@pytest.fixture(autouse=True)
def harness(base, folder, monkeypatch):
    """The harness's own thousands of task files take seconds to index, and are left out."""
    import datasets
    import lm_eval.evaluator
    import lm_eval.tasks

    import nanochat.evals.harness  # noqa: F401

    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(folder))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    manager = functools.partial(lm_eval.tasks.TaskManager, include_defaults=False)
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", manager)
    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)  # which runs pip, for seconds


@pytest.fixture
def run(folder):
    """Returns each item's responses."""

    def evaluate(model_args, task, **options):
        manager = lm_eval.tasks.TaskManager(include_path=str(folder / "tasks"))
        results = lm_eval.simple_evaluate(
            "nanochat", model_args, tasks=[task], task_manager=manager, bootstrap_iters=0, **options
        )
        samples = results["samples"][task]
        return [[response for of_request in sample["resps"] for response in of_request] for sample in samples]

    return evaluate


def firsts(responses):
    return [of_item[0] for of_item in responses]


def user(text):
    return {"role": "user", "content": text}


def reply_log_prob(model, messages, start, text):
    tokenizer = model.engine.tokenizer
    prompt = reply_prompt(tokenizer, messages) + tokenizer.encode(start)
    span = Span(np.array(prompt + tokenizer.encode(text)), len(prompt))
    return model.engine.model.scorer.log_probs([span], Scoring())[0]


@pytest.mark.parametrize("model_args", ["name=sft/ar", "name=sft/diffusion", "name=sft/block,stream=denoiser"])
@pytest.mark.parametrize("has_template", [True, False])
def test_a_chat_model_gives_the_chat_s_answers(run, model_args, has_template):
    model = nanochat.load(model_args.removeprefix("name=").partition(",")[0])
    options = {"mode": "diffusion"} if "block" in model_args else {}
    replies = run(model_args, "write", apply_chat_template=has_template)
    assert firsts(replies) == model.chat(QUESTIONS, 12, temperature=0, **options)
    scores = run(model_args, "choose", apply_chat_template=has_template)
    for question, of_item in zip(QUESTIONS, scores, strict=True):
        expected = [reply_log_prob(model, [user(question)], "", choice) for choice in CHOICES]
        assert firsts(of_item) == approx(expected, abs=1e-4)


def test_a_system_instruction_shots_and_a_prefix_are_in_the_prompt(run):
    model = nanochat.load("sft/ar")
    options = {"apply_chat_template": True, "system_instruction": "Be short.", "num_fewshot": 1, "limit": 1}
    [scores] = run("name=sft/ar", "choose_prefixed", **options)
    expected = []
    for shot in QUESTIONS[1:]:  # the harness draws one of them
        messages = [user(f"Be short.\n\n{shot}"), {"role": "assistant", "content": "Ben Mia"}, user(QUESTIONS[0])]
        expected.append(approx([reply_log_prob(model, messages, "Ben", f" {each}") for each in CHOICES], abs=1e-4))
    assert firsts(scores) in expected

    conversations = [[user(question), {"role": "assistant", "content": "Ben"}] for question in QUESTIONS]
    continued = run("name=sft/ar", "prefixed", apply_chat_template=True)
    assert firsts(continued) == model.chat(conversations, 12, temperature=0)


def test_a_chat_model_can_still_be_read_as_documents(run):
    expected = nanochat.load("sft/ar").generate(QUESTIONS, 12, temperature=0)
    assert firsts(run("name=sft/ar,chat=False", "write")) == expected


def test_gen_kwargs_are_applied(run):
    model = nanochat.load("best")
    one_step = firsts(run("name=best", "write", gen_kwargs="steps=1,order=confidence"))
    assert one_step == model.generate(QUESTIONS, 12, temperature=0, steps=1, order="confidence")
    assert one_step != firsts(run("name=best", "write"))
    for name in ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"):
        short = run("name=best", "write", gen_kwargs={name: 2, "num_beams": 1})
        assert firsts(short) == model.generate(QUESTIONS, 2, temperature=0)
    long_replies = firsts(run("name=sft/ar", "write", gen_kwargs="min_new_tokens=12"))
    assert long_replies == nanochat.load("sft/ar").chat(QUESTIONS, 12, temperature=0, min_tokens=12)


@pytest.mark.parametrize(
    ("model_args", "options", "message"),
    [
        ("name=best", {"gen_kwargs": "stpes=1"}, "Did you mean steps"),
        ("name=ar", {"gen_kwargs": "steps=1"}, "has no steps"),
        ("name=sft/block,stream=causal", {"gen_kwargs": "steps=1"}, "with stream=causal .* has no steps"),
        ("name=best,steps=2", {"gen_kwargs": "steps=1"}, "steps is 2 in --model_args"),
        ("name=ar", {"gen_kwargs": "num_beams=4"}, "num_beams=4"),
        ("name=ar", {"gen_kwargs": "max_length=40"}, "max_length"),
        ("name=ar", {"gen_kwargs": "do_sample=True,temperature=0"}, "temperature is 0"),
        ("name=ar,max_length=12", {}, "no room for a prompt"),
        ("name=ar", {"apply_chat_template": True}, "sft/TAG"),
        ("name=ar,chat=True", {}, "base model"),
        ("name=ar,parallelize=True", {}, "no option 'parallelize'"),
        ("name=ar,add_bos_token=False", {}, "add_bos_token"),
        ("name=ar,dtype=int8", {}, "dtype"),
        ("name=ar", {"device": "cuda:1"}, "cuda:1"),
        ("name=ar", {"batch_size": "0"}, "batch_size"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(run, model_args, options, message):
    with pytest.raises(UserError, match=message):
        run(model_args, "write", **options)


def test_samples_depend_on_the_seed_and_the_repeat_alone(run):
    samples = run("name=ar", "sample")
    assert all(len(set(of_item)) == 3 for of_item in samples)
    assert run("name=ar", "sample", batch_size=1, samples={"sample": [2]}) == samples[2:]
    other_seed = run("name=ar", "sample", torch_random_seed=7)
    assert other_seed != samples
    assert run("name=ar,seed=7", "sample") == other_seed


def test_max_length_keeps_the_last_tokens(run):
    model = nanochat.load("ar")
    tokens = np.array(model.engine.tokenizer.encode_document(f"{QUESTIONS[2]} {CHOICES[0]}"))
    n_scored = len(model.engine.tokenizer.encode(f" {CHOICES[0]}"))
    [expected] = model.engine.model.scorer.log_probs([Span(tokens[-9:], 9 - n_scored)], Scoring())
    assert run("name=ar,max_length=8", "choose")[2][0][0] == approx(expected, abs=1e-4)


def test_the_cache_never_answers_for_another_model_or_setting(run, folder, tmp_path, monkeypatch):
    cache = str(tmp_path / "cache")
    cases = [
        ("name=ar", "choose", {}),
        ("name=best", "choose", {}),
        ("name=ar,dtype=bfloat16", "choose", {}),
        ("name=ar,max_length=8", "choose", {}),
        ("name=block,stream=causal", "choose", {}),
        ("name=block,stream=denoiser", "choose", {}),
        ("name=sft/ar", "write", {}),
        ("name=sft/ar,chat=False", "write", {}),
        ("name=best,order=ancestral,steps=2", "write", {}),
        ("name=best,order=ancestral,steps=2", "write", {"torch_random_seed": 7}),
        ("name=best,order=ancestral,steps=1", "write", {}),
        ("name=ar", "sample", {}),
    ]
    results = [run(model_args, task, use_cache=cache, **options) for model_args, task, options in cases]
    assert len(set(map(str, results))) == len(cases)

    retrained = shutil.copytree(folder, tmp_path / "retrained")
    shutil.rmtree(retrained / "base_checkpoints" / "ar")
    (retrained / "base_checkpoints" / "best").rename(retrained / "base_checkpoints" / "ar")
    with monkeypatch.context() as patch:
        patch.setenv("NANOCHAT_BASE_DIR", str(retrained))
        assert run("name=ar", "choose", use_cache=cache) == results[1]

    monkeypatch.setattr(lists, "score", None)  # from here on, all must come from the cache
    monkeypatch.setattr(lists, "Response", None)
    for index in (0, -2, -1):
        model_args, task, options = cases[index]
        assert run(model_args, task, use_cache=cache, **options) == results[index]


@pytest.mark.parametrize(
    ("task", "function", "n_results"),
    [("choose", "score", 6), ("roll", "score", 3), ("write", "write", 3), ("sample", "write", 9)],
)
def test_an_interrupted_run_keeps_what_was_done(run, tmp_path, monkeypatch, task, function, n_results):
    whole = run("name=ar", task)
    real = getattr(lists, function)
    computed = []

    def interrupted_once(*arguments):
        for result in real(*arguments):
            computed.append(result)
            if len(computed) == 3:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(lists, function, interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run("name=ar", task, use_cache=str(tmp_path / "cache"))
    resumed = run("name=ar", task, use_cache=str(tmp_path / "cache"))
    assert len(computed) == n_results + 1  # only the result that was under way is computed twice
    for actual, expected in zip(resumed, whole, strict=True):
        assert actual == [approx(each, abs=1e-4) for each in expected]


def test_the_command(run, folder, tmp_path):
    common = ["--model=nanochat", "--tasks=write", f"--include_path={folder / 'tasks'}"]
    model_args = "--model_args=pretrained=sft/ar,dtype=float32,device=cpu"
    flags = ["--gen_kwargs=temperature=3", "--seed=5", "--trust_remote_code", "--apply_chat_template"]
    command.main([*common, model_args, *flags, "--log_samples", f"--output_path={tmp_path}"])
    [samples_file] = (tmp_path / "sft__ar").glob("samples_*")
    written = [json.loads(line)["filtered_resps"] for line in samples_file.read_text().splitlines()]
    sampled = {"gen_kwargs": "temperature=3,do_sample=True", "torch_random_seed": 5, "apply_chat_template": True}
    assert written == run("name=sft/ar", "write", **sampled)
    [results_file] = (tmp_path / "sft__ar").glob("results_*")
    config = json.loads(results_file.read_text())["config"]
    assert (config["model_name"], config["model_dtype"], config["batch_size"]) == ("sft/ar", "torch.float32", "auto")

    with pytest.raises(SystemExit, match="top_k is in both"):
        command.main([*common, "--model_args=name=ar,top_k=1", "--gen_kwargs=top_k=2"])
    with pytest.raises(SystemExit, match="no template chatml"):
        command.main([*common, model_args, "--apply_chat_template=chatml"])


def test_gen_kwargs_choose_a_block_model_s_mode(run):
    replies = run("name=sft/block,stream=denoiser", "write", gen_kwargs="mode=causal")
    assert firsts(replies) == nanochat.load("sft/block").chat(QUESTIONS, 12, temperature=0, mode="causal")


def test_a_temperature_of_0_makes_a_sampled_task_greedy(run, folder, tmp_path):
    flags = ["--model=nanochat", "--model_args=pretrained=ar", "--tasks=warm", "--gen_kwargs=temperature=0"]
    command.main([*flags, f"--include_path={folder / 'tasks'}", "--log_samples", f"--output_path={tmp_path}"])
    [samples_file] = (tmp_path / "ar").glob("samples_*")
    written = [json.loads(line)["filtered_resps"] for line in samples_file.read_text().splitlines()]
    assert written == run("name=ar", "write")
