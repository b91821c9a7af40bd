"""The server's speed for one client and for many, over real connections, beside the engine's own."""

import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import TypedDict

from nanochat.engine import Engine, at_least
from nanochat.pipeline import clients, speed
from nanochat.pipeline.clients import Body
from nanochat.pipeline.speed import Spread
from nanochat.report.table import Table
from nanochat.serve.config import RequestDefaults, ServerConfig

CLIENTS = (1, 16)
ROUNDS = 2  # requests a client in one timing
PROMPT_TOKENS = 32
SHORT_TOKENS = 8  # of the short request's prompt, and of its answer


class Throughput(TypedDict):
    clients: int
    tokens_a_second: Spread  # of all clients
    engine_tokens_a_second: Spread  # for the same requests as one batch, without a server


class ServerSpeed(TypedDict):
    decode_tokens: int
    throughput: list[Throughput]
    short_request_seconds: Spread  # behind a request whose prompt and answer are each as long as the context


def measure(engine: Engine, new_tokens: int, repeats: int) -> ServerSpeed:
    """In the model's default decoding. No end token stops a text."""
    from nanochat.serve import server  # here, since the other parts of the benchmark need no FastAPI

    new_tokens = min(new_tokens, engine.context // 2)
    service = server.make_service([{engine.name: engine}], ServerConfig())
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool, server.in_background(service) as port:
        throughput = [_throughput(engine, pool, port, count, new_tokens, repeats) for count in CLIENTS]
        [long_prompt] = _prompts(engine, 1, engine.context - 1)
        [short_prompt] = _prompts(engine, 1, SHORT_TOKENS)
        long = _body(long_prompt, engine.context, seed=0)
        short = _body(short_prompt, SHORT_TOKENS, seed=0)
        seconds = [pool.submit(clients.seconds_behind, port, long, short).result() for _ in range(repeats)]
    return ServerSpeed(decode_tokens=new_tokens, throughput=throughput, short_request_seconds=speed.spread(seconds))


def _prompts(engine: Engine, count: int, length: int) -> list[str]:
    """Different texts, each of at most `length` tokens."""
    tokenizer = engine.tokenizer
    tokens = [token for token in speed.prompt_tokens(tokenizer, 2 * count * length) if token != tokenizer.bos]
    texts = [engine.text(tokens[start : start + length]) for start in range(0, count * length, length)]
    return [engine.text(tokenizer.encode(text)[:length]).rstrip("\ufffd") for text in texts]


def _body(prompt: str, new_tokens: int, seed: int) -> Body:
    return {"prompt": prompt, "max_tokens": new_tokens, "min_tokens": new_tokens, "seed": seed}


def _throughput(engine: Engine, pool: Executor, port: int, n_clients: int, new_tokens: int, repeats: int) -> Throughput:
    """The server and the engine take turns, so that a drift in the machine's speed reaches both."""
    prompts = _prompts(engine, n_clients, min(PROMPT_TOKENS, engine.context // 4))
    bodies = [_body(prompt, new_tokens, seed) for seed, prompt in enumerate(prompts)]
    defaults = RequestDefaults()
    requests = []
    for seed, prompt in enumerate(prompts):
        sampling = engine.sampling(temperature=defaults.temperature, top_k=defaults.top_k, seed=seed)
        requests.append(at_least(engine.text_request(prompt, new_tokens, sampling), new_tokens))

    served = []
    direct = []
    for _ in range(1 + repeats):  # the first warms up
        served.append(pool.submit(clients.tokens_a_second, port, bodies, ROUNDS).result())
        direct.append(n_clients * new_tokens / speed.timed(lambda: engine.model.generate(requests)))
    return Throughput(
        clients=n_clients, tokens_a_second=speed.spread(served[1:]), engine_tokens_a_second=speed.spread(direct[1:])
    )


def table(result: ServerSpeed) -> Table:
    alone = result["throughput"][0]["tokens_a_second"]["median"]
    rows = []
    for each in result["throughput"]:
        served = each["tokens_a_second"]
        direct = each["engine_tokens_a_second"]
        against_one = f"{served['median'] / alone:.1f}×"
        against_engine = f"{served['median'] / direct['median']:.0%}"
        rows.append([str(each["clients"]), speed.show(served), against_one, speed.show(direct), against_engine])
    header = ["server: clients", "tokens a second", "against one", "the engine alone", "against that"]
    note = (
        f"Streamed completions of {result['decode_tokens']} tokens. One of {SHORT_TOKENS} tokens took "
        f"{speed.show(result['short_request_seconds'], '.2f')} seconds behind one as long as the context."
    )
    return Table(header, [rows], [note])
