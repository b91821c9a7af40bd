"""Importing this registers the model type `nanochat` with EleutherAI's lm-evaluation-harness."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import lm_eval.models  # noqa: F401  (it registers its own types only while no other is there)
import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook, hash_args
from lm_eval.api.registry import register_model
from lm_eval.utils import simple_parse_args_string, warning_once
from tqdm import tqdm

from nanochat import arguments, lists
from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.common.files import json_digest
from nanochat.common.runtime import DTYPES, Runtime, choose_dtype
from nanochat.data.conversation import reply_prompt
from nanochat.engine import Engine, at_least
from nanochat.evals import harness_requests, store
from nanochat.evals.evaluated_model import identity
from nanochat.evals.harness_requests import DEFAULT_MAX_TOKENS, GenerationSettings, logger, read_chat
from nanochat.inference.sampling import noise_key
from nanochat.inference.scoring import Span
from nanochat.inference.sequence import GenerationRequest
from nanochat.lists import BatchLimit

HARNESS_DEVICE = "cuda:0"  # what the harness passes when it was given none
MODEL_ARGS = (
    *("pretrained", "name", "stream", "chat", "device", "dtype", "max_length", "max_gen_toks"),
    *("batch_size", "max_batch_size", "add_bos_token", "trust_remote_code"),
    *arguments.SAMPLING_CHECKS,
)


@register_model("nanochat")
class Harness(LM):
    """--model_args pretrained=NAME[,stream=causal][,order=...]. A diffusion model's likelihoods are left to right."""

    def __init__(
        self,
        name: str | None = None,
        stream: str = "",
        device: str | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        *,
        pretrained: str | None = None,
        chat: bool | None = None,
        dtype: str | torch.dtype = "auto",
        max_length: int | None = None,
        max_gen_toks: int = DEFAULT_MAX_TOKENS,
        add_bos_token: bool = True,
        trust_remote_code: bool = False,  # --trust_remote_code is for a task's data. No model here has code.
        **options: object,
    ):
        """`options` are for decoding. `pretrained` is the harness's word for `name`."""
        super().__init__()
        arguments.refuse_unknown(options, MODEL_ARGS)
        if bool(name) == bool(pretrained):
            raise UserError("Name one model, as with --model_args pretrained=TAG.")
        if not arguments.flag("add_bos_token", add_bos_token):
            raise UserError("These models always read BOS first. Leave out add_bos_token.")
        self.options = arguments.sampling_options(options)
        self.max_length = None if max_length is None else arguments.count("max_length", max_length)
        self.max_gen_toks = arguments.count("max_gen_toks", max_gen_toks)

        runtime = _runtime(device, dtype)
        self._device = runtime.device
        self.saved = catalog.find(str(name or pretrained))  # the harness reads a tag such as 2024 as a number
        self.engine = _with_stream(Engine.load(self.saved, runtime), stream)
        self.is_chat = self.engine.is_chat if chat is None else arguments.flag("chat", chat)
        if self.is_chat and not self.engine.is_chat:
            raise UserError(f"{self.engine.name} is a base model. Leave out chat, or name a chat model as sft/TAG.")
        self.default_options = {"mode": "diffusion"} if stream == "denoiser" else {}
        self.engine.sampling(**(self.default_options | self.options))  # to refuse a bad option before any work
        self.batch_limit = _batch_limit(self.engine, batch_size, max_batch_size)

        # With the seed, the code and a request, this is all that a result depends on.
        self.info = {
            "model_name": self.saved.name,
            "model_step": self.saved.step,
            "model_sha": json_digest([identity(self.saved), self.engine.tokenizer.digest]),
            "model_objective": self.engine.model.objective.title,
            "model_num_parameters": sum(weight.numel() for weight in self.engine.model.network.parameters()),
            "model_device": runtime.device_name,
            "model_dtype": str(runtime.dtype),
            "model_stream": stream or None,
            "model_chat": self.is_chat,
            "model_options": self.options,
            "model_max_length": self.max_length,
            "model_max_gen_toks": self.max_gen_toks,
        }

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "Harness":
        """The harness always adds a device, so one in --model_args must replace that, and not collide with it."""
        added = {name: value for name, value in (additional_config or {}).items() if value is not None}
        return cls(**(added | arg_dict))

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> "Harness":
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def get_model_info(self) -> Mapping[str, object]:
        """The harness adds this to its results."""
        return self.info

    @property
    def seed(self) -> int:
        """The harness hands --seed to torch, and not to the model."""
        return self.options.get("seed", torch.initial_seed())

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """The harness's keys hold only the request. Ours also say whose result it is, so models can share a file."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            setting = json_digest([self.info, store.code_digest()])
            cache_hook.dbdict.encode_key = lambda key: f"{setting} {self.seed} {key}"

    # Chat

    @property
    def tokenizer_name(self) -> str:
        """Names the template in the keys of --cache_requests. Its output is the same for all our models."""
        self._require_chat()
        return "nanochat-conversation"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if not chat_template:
            return None
        self._require_chat()
        if isinstance(chat_template, str):
            raise UserError(f"There is no template {chat_template}. Pass --apply_chat_template without a name.")
        return harness_requests.TEMPLATE

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self._require_chat()
        return harness_requests.spell_chat(chat_history, add_generation_prompt)

    def _require_chat(self) -> None:
        if not self.is_chat:
            cure = "leave out chat=False" if self.engine.is_chat else "name a chat model as sft/TAG"
            raise UserError(f"{self.engine.name} reads documents, not turns. Drop --apply_chat_template, or {cure}.")

    # Scoring

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """For each (context, text): the text's log-probability, and whether greedy decoding would write it."""
        scores = lists.score(self.engine.model.scorer, (self._span(*instance.args) for instance in requests))
        results = []
        for instance, scored in zip(tqdm(requests, desc="Scoring"), scores, strict=True):
            results.append((scored.log_prob, scored.is_greedy))
            self.cache_hook.add_partial("loglikelihood", instance.args, results[-1])
        return results

    def _span(self, context: str, text: str) -> Span:
        tokenizer = self.engine.tokenizer
        if self.is_chat and context:  # with no context, the harness wants the text's unconditional likelihood
            chat = read_chat(context)
            if not context.startswith(harness_requests.MARK):
                text = text.removeprefix(" ")  # it joins the text to a document's context. A reply starts without it.
            span = lists.make_span(tokenizer, reply_prompt(tokenizer, chat.messages), chat.reply_start, text)
        else:
            span = lists.make_span(tokenizer, [tokenizer.bos], context, text)
        n_cut = self._count_cut_tokens(len(span.tokens) - 1)  # the last token is only predicted
        if n_cut >= span.start:
            raise UserError(f"A text to score has {len(span.tokens) - span.start} tokens. Raise max_length to that.")
        return Span(span.tokens[n_cut:], span.start - n_cut)

    def _count_cut_tokens(self, n_tokens: int) -> int:
        """How many of an input's first tokens must go. As in CORE, none do unless max_length is given."""
        if self.max_length is not None:
            return max(0, n_tokens - self.max_length)
        context = self.engine.context
        if n_tokens > context:
            advice = f"They are fed whole. To cut them, add max_length={context} to --model_args."
            warning_once(logger, f"Some requests may outgrow the model's context of {context} tokens. {advice}")
        return 0

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """The log-probability of each whole text as a document, however long."""
        windows = [self._windows(instance.args[0]) for instance in requests]
        scores = lists.score(self.engine.model.scorer, (window for of_text in windows for window in of_text))
        totals = []
        for instance, of_text in zip(tqdm(requests, desc="Scoring"), windows, strict=True):
            totals.append(sum((next(scores).log_prob for _ in of_text), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", instance.args, totals[-1])
        return totals

    def _windows(self, text: str) -> list[Span]:
        """Each token once, with a full context's worth of tokens in every window but the first."""
        tokens = np.array(self.engine.tokenizer.encode_document(text))
        context = self.max_length or self.engine.context
        windows = []
        for start in range(1, len(tokens), context):
            end = min(start + context, len(tokens))
            first = max(0, end - 1 - context)
            windows.append(Span(tokens[first:end], start - first))
        return windows

    # Generation

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """For each (context, generation kwargs): the continuation or the reply, up to the first of its stop texts."""
        settings = [self._settings(instance.args[1]) for instance in requests]
        repeats = lists.repeat_numbers(hash_args("generate_until", instance.args) for instance in requests)
        cache = {} if self.cache_hook.dbdict is None else self.cache_hook.dbdict
        texts = [""] * len(requests)
        pending = []  # (the instance's index, its key in the cache)
        generation_requests = []
        for index, instance in enumerate(requests):
            # The harness looks up only greedy requests, whose repeats are equal. Each sample has a key of its own.
            repeat = repeats[index] if settings[index].is_sampled else 0
            key_args = (*instance.args, repeat) if settings[index].is_sampled else instance.args
            key = hash_args("generate_until", key_args)
            if key in cache:
                texts[index] = cache[key]
            else:
                pending.append((index, key))
                generation_requests.append(self._generation_request(instance.args[0], settings[index], repeat))

        stop_texts = [settings[index].stop_texts for index, _ in pending]
        written = lists.write(self.engine, generation_requests, stop_texts, self.batch_limit)
        for number, response in tqdm(written, desc="Generating", total=len(pending)):
            index, key = pending[number]
            texts[index] = response.text
            cache[key] = response.text
        return texts

    def _settings(self, kwargs: dict[str, object]) -> GenerationSettings:
        settings = harness_requests.read_generation_kwargs(kwargs, self.options, self.max_gen_toks)
        if settings.is_sampled:
            # A temperature alone means sampling too. Unless told, the harness would cache one sample for all repeats.
            kwargs["do_sample"] = True
        return settings

    def _generation_request(self, context: str, settings: GenerationSettings, repeat: int) -> GenerationRequest:
        engine = self.engine
        sampling = engine.sampling(**({"seed": self.seed} | self.default_options | settings.options))
        # The noise does not depend on a request's place in the list, which --limit, the cache and other tasks change.
        sampling = replace(sampling, seed=noise_key(sampling.seed, int(json_digest(context), 16), repeat))
        if self.is_chat:
            chat = read_chat(context)
            prompt = reply_prompt(engine.tokenizer, chat.messages) + engine.tokenizer.encode(chat.reply_start)
            request = engine.reply_request([], settings.max_tokens, sampling)
        else:
            prompt = engine.tokenizer.encode_document(context)
            request = engine.text_request("", settings.max_tokens, sampling)  # which would refuse a long prompt
        n_cut = self._count_cut_tokens(len(prompt) + settings.max_tokens)
        if n_cut >= len(prompt):
            raise UserError(
                f"max_length={self.max_length} leaves no room for a prompt before {settings.max_tokens} new tokens. "
                "Raise it, or lower max_gen_toks in --gen_kwargs."
            )
        return at_least(replace(request, prompt=prompt[n_cut:]), settings.min_tokens)


def _runtime(device_name: str | None, dtype: str | torch.dtype) -> Runtime:
    device = arguments.device("device", "" if device_name in (None, HARNESS_DEVICE) else device_name)
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name != "auto" and dtype_name not in DTYPES:
        arguments.refuse("dtype", dtype_name, f"auto or one of {', '.join(DTYPES)}")
    return Runtime(device, DTYPES.get(dtype_name) or choose_dtype(device))


def _with_stream(engine: Engine, stream: str) -> Engine:
    causal_stream = engine.model.causal_stream
    if stream not in (("causal", "denoiser") if causal_stream else ("",)):
        raise UserError("A block model, and no other, needs stream=causal or stream=denoiser in --model_args.")
    if causal_stream and stream == "causal":
        return replace(engine, name=f"{engine.name} with stream=causal", model=causal_stream)
    return engine


def _batch_limit(engine: Engine, batch_size: int | str, max_batch_size: int | None) -> BatchLimit:
    """As in the harness's own models, `max_batch_size` only bounds an automatic size."""
    if str(batch_size).isdecimal():
        return BatchLimit(arguments.count("batch_size", int(batch_size)))
    if not re.fullmatch(r"auto(:[0-9]+)?", str(batch_size)):
        arguments.refuse("batch_size", str(batch_size), "auto or a number of texts")
    limit = BatchLimit.default(engine)
    return limit if max_batch_size is None else limit._replace(rows=arguments.count("max_batch_size", max_batch_size))
