"""The benchmark: each objective's training, CORE, decoding and serving at a preset's shape."""

import gc
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TypedDict

import torch

from nanochat.checkpoint import checkpoint
from nanochat.common import units
from nanochat.common.files import base_dir, write_json
from nanochat.common.gpus import GIB
from nanochat.common.runtime import Runtime
from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine, make_sampling
from nanochat.evals import bundle
from nanochat.model import backends
from nanochat.model.gpt import GPT
from nanochat.objectives.language_model import LanguageModel
from nanochat.pipeline import server_speed, speed
from nanochat.pipeline.server_speed import ServerSpeed
from nanochat.pipeline.speed import DecodingSpeed, Spread, TrainingSpeed
from nanochat.report.table import Table
from nanochat.train.plan import Plan

PARTS = ("train", "loader", "core", "decode", "server")


@dataclass(frozen=True)
class BenchSettings:
    """bench's flags. Its --help says what each means."""

    parts: list[str]
    max_per_task: int
    prompt_tokens: list[int]
    decode_tokens: int
    batch_sizes: list[int]
    repeats: int


class ObjectiveSpeed(TypedDict, total=False):
    train: TrainingSpeed
    trained: bool  # whether CORE and decoding used a trained model, and not random weights
    core_items_a_second: Spread
    decoding: dict[str, list[DecodingSpeed]]  # by mode
    server: ServerSpeed


def measure_loader(plan: Plan, tokenizer: Tokenizer | None, settings: BenchSettings, runtime: Runtime) -> Spread | None:
    if tokenizer is None or len(shards.all_paths()) < 2:
        runtime.print("The loader is left out: it needs a tokenizer and shards.")
        return None
    tokens_a_second = speed.loading(tokenizer, plan, settings.repeats)
    runtime.print(f"Loader: {speed.show(tokens_a_second)} tokens/s a rank")
    return tokens_a_second


def measure_objective(
    plan: Plan, tokenizer: Tokenizer | None, settings: BenchSettings, runtime: Runtime
) -> ObjectiveSpeed:
    """All but training use the plan's own model if it has been trained."""
    plan.micro_batches(runtime.world_size)  # refuses a batch that does not divide
    runtime.print(f"\n== {plan.settings.objective}")
    result = ObjectiveSpeed()
    if "train" in settings.parts:
        result["train"] = _training(plan, settings.repeats, runtime.for_training())
    if not {"core", "decode", "server"} & set(settings.parts):
        return result

    saved = checkpoint.newest(checkpoint.tag_dir(plan.settings.tag))
    if saved and saved.config == plan.config:
        model = saved.load(runtime)
        result["trained"] = True
    else:
        model = _untrained(plan, runtime)
        result["trained"] = False
        runtime.print(f"{plan.settings.tag} is not trained yet. Random weights say nothing of tokens a pass.")
    model.network.freeze()
    if "core" in settings.parts and model.objective.supports("scoring"):
        items_a_second = _core(model, tokenizer, plan.settings.eval_bundle, settings, runtime)
        if items_a_second:
            result["core_items_a_second"] = items_a_second
    if "decode" in settings.parts and model.objective.supports("decoding"):
        result["decoding"] = _decoding(model, tokenizer, settings)
        runtime.print(decoding_table(result["decoding"]).text())
    if "server" in settings.parts and model.objective.supports("decoding") and runtime.rank == 0:
        served = _server(model, tokenizer, settings, runtime)
        if served:
            result["server"] = served
    return result


def _untrained(plan: Plan, runtime: Runtime) -> LanguageModel:
    return LanguageModel(GPT(plan.config, runtime.device, runtime.dtype).initialize(seed=0), plan.objective)


def _training(plan: Plan, repeats: int, runtime: Runtime) -> TrainingSpeed:
    """The result is also saved, for the speedrun's budget."""
    torch.compiler.reset()
    gc.collect()  # or the last objective's weights would count towards this one's peak
    model = _untrained(plan, runtime)
    result = speed.training(model, plan, repeats, runtime)

    is_cuda = runtime.device.type == "cuda"
    figures = [
        f"{speed.show(result['tokens_a_second'])} tokens/s",
        f"{speed.show(result['flops_a_second'], '.3g')} FLOP/s",
    ]
    if result["mfu"]:
        figures.append(f"MFU {result['mfu']:.1%}")
    if result["peak_bytes"]:
        what = "peak memory" if is_cuda else "the process's peak memory so far"
        figures.append(f"{what} {result['peak_bytes'] / GIB:.2f} GiB")
    figures.append(f"after {units.duration(result['warm_up_seconds'])} of compiling and warming up")
    runtime.print(f"Training: {', '.join(figures)}")
    projected = units.duration(result["projected_seconds"])
    runtime.print(f"Projected: {projected} for its {plan.steps} steps, without evaluation")
    if is_cuda:
        result["sdpa_seconds"] = backends.time_sdpa(model.network, model.objective.causal)
        kernels = [f"{name} {1000 * seconds:.2f} ms" for name, seconds in result["sdpa_seconds"].items()]
        runtime.print(f"SDPA, a full layer: {', '.join(kernels)}")
    if runtime.rank == 0:
        write_json(speed.saved_speed(base_dir(), plan, runtime.device_name, runtime.world_size), result)
    return result


def _core(
    model: LanguageModel, tokenizer: Tokenizer | None, path: str | None, settings: BenchSettings, runtime: Runtime
) -> Spread | None:
    """Items a second on the bundle at `path`, or on one that has been downloaded already."""
    if tokenizer is None or not (path or bundle.download_dir().exists()):
        runtime.print("CORE is left out: it needs a tokenizer, and the tasks in the base directory or --eval-bundle.")
        return None
    tasks = bundle.open_bundle(path)
    items_a_second = speed.scoring(model, tokenizer, tasks, settings.max_per_task, settings.repeats, runtime)
    name = f"{tasks.score_name}, the denoiser" if model.causal_stream else tasks.score_name
    runtime.print(f"{name}: {speed.show(items_a_second, '.1f')} items/s")
    return items_a_second


def _decoding(
    model: LanguageModel, tokenizer: Tokenizer | None, settings: BenchSettings
) -> dict[str, list[DecodingSpeed]]:
    """In each of the model's modes, or else by its defaults."""
    objective = model.objective
    choices = {mode: {"mode": mode} for mode in objective.modes} or {"default": {}}
    results = {}
    for name, choice in choices.items():
        sampling = make_sampling(objective, name, False, {"temperature": 0.8, "top_k": 50, **choice})
        results[name] = speed.decoding(
            model,
            tokenizer,
            sampling,
            settings.prompt_tokens,
            settings.decode_tokens,
            settings.batch_sizes,
            settings.repeats,
        )
    return results


def _server(
    model: LanguageModel, tokenizer: Tokenizer | None, settings: BenchSettings, runtime: Runtime
) -> ServerSpeed | None:
    """The model is served as a base model, on one device."""
    if tokenizer is None or not find_spec("fastapi"):
        runtime.print("The server is left out: it needs a tokenizer, and FastAPI installed.")
        return None
    engine = Engine("bench", model, tokenizer, is_chat=False)
    result = server_speed.measure(engine, settings.decode_tokens, settings.repeats)
    runtime.print(server_speed.table(result).text())
    return result


def decoding_table(results: dict[str, list[DecodingSpeed]]) -> Table:
    """A section for each model or mode."""

    def row(name: str, result: DecodingSpeed) -> list[str]:
        return [
            name,
            str(result["batch_size"]),
            str(result["prompt_tokens"]),
            str(result["decode_tokens"]),
            speed.show(result["first_token_ms"], ".1f"),
            speed.show(result["tokens_a_second"]),
            f"{result['tokens_a_pass']:.2f}",
        ]

    header = ["decoding", "rows", "prompt", "new", "first token, ms", "tokens a second", "tokens a pass"]
    note = (
        "Medians and ranges, after one untimed run. Tokens a second are of all rows, and include reading the prompt. "
        "End tokens do not stop a row, and EOS padding or loops are easy to predict, which flatters tokens a pass."
    )
    return Table(header, [[row(name, result) for result in section] for name, section in results.items()], [note])
