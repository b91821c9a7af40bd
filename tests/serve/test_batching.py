"""Continuous batching: who shares a pass, who waits, and that nobody's text depends on it."""

import asyncio
import random
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import httpx
import psutil
import pytest
from echo_server import BYTES, VOCAB_SIZE, serve
from helpers import random_model

from nanochat.common.errors import UserError
from nanochat.common.gpus import GIB
from nanochat.engine import Engine
from nanochat.inference.sampling import MODES, ORDERS
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill import filling
from nanochat.infill.gap import make_gap
from nanochat.serve.config import ServerConfig
from nanochat.serve.server import make_service

OPTIONS = {
    "ar": [{}],
    "diffusion": [*({"order": order, "block": 4} for order in ORDERS), {"refine": 0.3}, {"steps": 2}],
    "block": [*({"mode": mode} for mode in MODES), {"steps": 2}],
}


@pytest.fixture(scope="module")
def engines():
    return {name: Engine(name, random_model(name, VOCAB_SIZE, seq_len=256), BYTES, is_chat=False) for name in OPTIONS}


def make_scheduler(engines, **limits):
    return make_service([engines], ServerConfig(**limits)).scheduler


def never():
    return asyncio.Event().wait()


def plain(engine, n_prompt, n_new, **options):
    """No end token stops it."""
    return GenerationRequest([65] * n_prompt, n_new, engine.sampling(**options))


def gap(engine, seed=0):
    return make_gap(engine, engine.text_request("", 5, engine.sampling(seed=seed)), "Mia has ", " fox.", None)


def watch_passes(scheduler, name):
    """A list that gets, for each pass of that model, the lengths of the texts and the cache's slots."""
    decoder = scheduler.workers[0].batches[name].decoder
    step = decoder.step
    passes = []

    def recording(states):
        lengths = [len(state.pending_input.tokens) for state in states or decoder.live]
        updates = step(states)
        cache = getattr(decoder.forward, "cache", None)
        passes.append((lengths, cache.store.nbytes if cache else 0))
        return updates

    decoder.step = recording
    return passes


async def last_update(scheduler, name, request):
    frames = [frame async for frame in scheduler.submit(name, [request], never)]
    return frames[-1].update


def together(scheduler, named_requests):
    async def ask_all():
        return await asyncio.gather(*(last_update(scheduler, name, request) for name, request in named_requests))

    return asyncio.run(ask_all())


@pytest.mark.parametrize("limits", [{}, {"batch_size": 5}, {"batch_memory": 0.005}], ids=str)
def test_a_seeded_text_is_the_same_alone_and_in_any_crowd(engines, limits):
    rng = random.Random(str(limits))
    asked = [(name, gap(engines[name], seed)) for seed, name in enumerate(["diffusion", "block"] * 3)]
    settings = [(name, each) for name in OPTIONS for each in OPTIONS[name]]
    for name, options in settings * 2:
        sampling = {"seed": rng.randrange(99), "temperature": rng.choice([0, 0.7, 1]), "top_k": rng.choice([0, 20])}
        request = plain(engines[name], 1, rng.randint(1, 12), **options, **sampling)
        asked.append((name, replace(request, prompt=rng.choices(range(256), k=rng.choice([1, 7, 120])))))
    rng.shuffle(asked)
    scheduler = make_scheduler(engines, queue_size=99, **limits)

    async def ask_later(name, request):
        await asyncio.sleep(rng.random() / 10)
        return await last_update(scheduler, name, request)

    async def ask_all():
        return await asyncio.gather(*(ask_later(name, request) for name, request in asked))

    for (name, request), served in zip(asked, asyncio.run(ask_all()), strict=True):
        *_, alone = filling.decode(engines[name], request)
        assert (served.tokens, served.finish) == (alone.tokens, alone.finish)


@pytest.mark.parametrize("name", OPTIONS)
def test_sequences_share_passes_up_to_the_batch_size(engines, name):
    scheduler = make_scheduler(engines, batch_size=6)
    passes = watch_passes(scheduler, name)
    together(scheduler, [(name, plain(engines[name], 5, 24, seed=seed)) for seed in range(9)])
    assert max(len(lengths) for lengths, _ in passes) == 6
    assert scheduler.stats()["tokens"] == 9 * 24


def test_the_cache_stays_within_its_half_of_the_budget(engines):
    budget = 200_000
    engine = Engine("ar", random_model("ar", 11, layers=48), BYTES, is_chat=False)  # whose cache is what counts
    scheduler = make_scheduler({"ar": engine}, batch_memory=10 * budget / GIB)
    passes = watch_passes(scheduler, "ar")
    sizes = [(2, 3)] * 12 + [(30, 3)] * 3 + [(2, 3)] * 12
    together(scheduler, [("ar", GenerationRequest([1] * given, new, engine.sampling())) for given, new in sizes])
    assert 0.8 * 5 * budget < max(n_bytes for _, n_bytes in passes) <= 1.1 * 5 * budget  # with a spare slot a row


@pytest.mark.parametrize("long_name", OPTIONS)
@pytest.mark.parametrize("short_name", ["ar", "diffusion"])
def test_a_short_request_overtakes_long_ones(engines, long_name, short_name):
    scheduler = make_scheduler(engines)
    passes = watch_passes(scheduler, "diffusion")

    async def race():
        long = scheduler.submit(long_name, [plain(engines[long_name], 200, 2000)] * 4, never)
        await anext(aiter(long))
        short = await last_update(scheduler, short_name, plain(engines[short_name], 4, 8))
        n_open = len(long.open)
        long.stop_all()
        return short.finish, n_open

    assert asyncio.run(race()) == ("length", 4)
    assert all(max(lengths) < 100 or min(lengths) > 100 for lengths, _ in passes)  # it was not padded to their length


def test_a_gap_gives_way_while_it_plans_and_can_be_stopped_there(engines):
    scheduler = make_scheduler(engines)
    engine = engines["diffusion"]
    long_gap = make_gap(engine, engine.text_request("", 90, engine.sampling()), "a " * 40, " b" * 30, 60)

    async def race():
        filling = scheduler.submit("diffusion", [long_gap] * 6, never)
        await last_update(scheduler, "ar", plain(engines["ar"], 4, 2))
        has_frames = not filling.arrived.empty()
        filling.stop_all()
        return has_frames, await last_update(scheduler, "diffusion", gap(engine))

    has_frames, after = asyncio.run(race())
    assert not has_frames and after.finish


@pytest.mark.parametrize("is_gap", [False, True])
def test_a_request_for_many_texts_does_not_keep_another_waiting_for_them_all(engines, is_gap):
    scheduler = make_scheduler(engines, batch_size=4)
    engine = engines["diffusion"]
    request = gap(engine) if is_gap else plain(engine, 4, 16)

    async def race():
        many = scheduler.submit("diffusion", [request] * 32, never)
        await last_update(scheduler, "diffusion", request)
        n_open = len(many.open)
        many.stop_all()
        return n_open

    assert asyncio.run(race()) >= (29 if is_gap else 16)


def test_frames_are_joined_unless_every_pass_is_wanted_and_one_sequence_can_be_stopped(engines):
    scheduler = make_scheduler(engines)
    requests = [plain(engines["ar"], 3, 2000), plain(engines["ar"], 3, 20)]

    async def read(every_pass):
        generation = scheduler.submit("ar", requests, never, every_pass)
        updates = [[], []]
        async for frame in generation:
            updates[frame.update.row].append(frame.update)
            generation.stop(0)
        return updates

    for every_pass in (True, False):
        stopped, whole = asyncio.run(read(every_pass))
        assert len(stopped) <= 1
        assert [event.token for update in whole for event in update.events] == whole[-1].tokens
        assert (len(whole) == 21) == every_pass


def test_a_failure_reaches_its_own_request_and_the_worker_goes_on(engines):
    scheduler = make_scheduler(engines)
    good = plain(engines["ar"], 3, 4)

    async def ask():
        with pytest.raises(IndexError):
            await last_update(scheduler, "ar", replace(good, prompt=[10**6]))
        with pytest.raises(ZeroDivisionError):
            await scheduler.call("ar", lambda engine: 1 / 0)
        with pytest.raises(UserError, match="Ask for fewer"):
            scheduler.submit("ar", [good] * 97, never)
        assert await scheduler.call("block", lambda engine: engine.name) == "block"
        return await last_update(scheduler, "ar", good)

    assert asyncio.run(ask()).tokens == engines["ar"].model.generate([good])[0].tokens


def test_a_failure_between_passes_is_reported_too(engines):
    scheduler = make_scheduler(engines)
    good = plain(engines["ar"], 3, 4)

    async def ask():
        unmeasurable = replace(good, closing=None)
        with pytest.raises(TypeError):
            [frame async for frame in scheduler.submit("ar", [good, unmeasurable], never)]
        return await last_update(scheduler, "ar", good)

    served = asyncio.run(asyncio.wait_for(ask(), 30))
    assert served.tokens == engines["ar"].model.generate([good])[0].tokens


def test_the_error_of_a_failed_pass_does_not_keep_its_cache(engines):
    scheduler = make_scheduler(engines)
    good = plain(engines["ar"], 3, 4)
    together(scheduler, [("ar", good)])
    store = weakref.ref(scheduler.workers[0].batches["ar"].decoder.forward.cache.store)
    with pytest.raises(IndexError) as kept:
        together(scheduler, [("ar", replace(good, prompt=[10**6]))])
    assert kept.value.__traceback__ and store() is None


def say(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def wait_for_stats(http, **wanted):
    for _ in range(500):
        stats = http.get("/stats").json()
        if wanted.items() <= stats.items():
            return stats
        time.sleep(0.02)
    raise AssertionError(stats)


def test_the_queue_is_bounded_and_stats_show_it():
    with serve(batch_size=2, queue_size=3) as server, httpx.Client(base_url=server.address, trust_env=False) as http:
        with ExitStack() as stack:
            body = say("slow" * 90)
            slow = [stack.enter_context(http.stream("POST", "/chat/completions", json=body)) for _ in range(6)]
            assert [response.status_code for response in slow] == [200] * 5 + [429]
            assert b"queue of 3" in slow[-1].read() and slow[-1].headers["retry-after"] == "1"
            wait_for_stats(http, requests=5, batch=2, queue=3, available_workers=0)
            while http.get("/stats").json()["tokens_per_second"] == 0:
                assert http.get("/stats").json()["requests"]
                time.sleep(0.05)
        wait_for_stats(http, requests=0, batch=0, queue=0, available_workers=1)


def test_64_clients_half_of_which_hang_up(chatty):
    command = [sys.executable, "-m", "scripts.chat_web", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            banner = next(line for line in process.stdout if not line.startswith("Model: "))
            assert banner.startswith("Serving diffusion-d2, d2, block-d2 at http://127.0.0.1:")
            with httpx.Client(base_url=banner.split()[5], timeout=60, trust_env=False) as http:
                crowd(http, psutil.Process(process.pid))
        finally:
            process.terminate()
        assert process.stdout.read() == ""  # no conversation is logged, and no error


def crowd(http, process):
    """The clients with even numbers get what they would get alone, while the others hang up. No memory is left over."""

    def ask(i):
        model = ["d2", "diffusion-d2", "block-d2"][i % 3]
        hangs_up = i % 2 == 1
        body = say(f"Who is number {i}?", model=model, seed=i, max_tokens=4000 if hangs_up else 10, stream=hangs_up)
        with http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200
            if hangs_up:
                return next(response.iter_lines())
            response.read()
            return response.json()["choices"][0]["message"]["content"]

    alone = [ask(i) for i in range(0, 64, 2)]
    assert len(set(alone)) > 24
    memory = []
    for _ in range(3):
        with ThreadPoolExecutor(64) as pool:
            assert list(pool.map(ask, range(64)))[::2] == alone
        wait_for_stats(http, requests=0, batch=0)
        memory.append(process.memory_info().rss / 2**20)
    print("MiB after each round:", memory)
    assert memory[-1] < memory[0] + 20
