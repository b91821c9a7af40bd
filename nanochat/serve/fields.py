"""Fields that the server does not apply.

Such a field is accepted if it asks for nothing. Otherwise it is refused by name, because to ignore it would be to
answer another question. Null asks for nothing, whatever the field.
"""

import json
from collections.abc import Collection, Mapping

from nanochat.common.errors import suggest
from nanochat.serve.refusals import Refusal

# The values at which a field asks for nothing.
NEUTRAL_VALUES: dict[str, list[object]] = {
    # OpenAI's
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "logit_bias": [{}, []],
    "logprobs": [False],
    "modalities": [["text"]],
    "moderation": [],
    "n": [1],
    "prediction": [],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "refusal": [""],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Those of llama.cpp, vLLM, Ollama and text-generation-webui, which front ends send to any server
    "add_bos_token": [True],
    "add_generation_prompt": [True],
    "ban_eos_token": [False],
    "chat_template_kwargs": [{}],
    "continuous_usage_stats": [False],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "ignore_eos": [False],
    "include_reasoning": [False],
    "length_penalty": [1],
    "min_p": [0],
    "mirostat": [0],
    "mirostat_mode": [0],
    "n_probs": [0],
    "rep_pen": [1],
    "repeat_penalty": [1],
    "repetition_penalty": [1],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "tfs": [1],
    "tfs_z": [1],
    "top_a": [0],
    "top_n_sigma": [-1, 0],
    "typ_p": [1],
    "typical_p": [1],
    "xtc_probability": [0],
}
# No value of these changes the answer.
BOOKKEEPING = {
    # Labels
    *("chat_id", "id", "metadata", "safety_identifier", "session_id", "user"),
    # Hints for caches
    *("cache_prompt", "keep_alive", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    # Settings of what NEUTRAL_VALUES keeps switched off
    *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent"),
    *("mirostat_eta", "mirostat_tau", "parallel_tool_calls", "reasoning_format", "repeat_last_n", "xtc_threshold"),
}
# The same for a message and its parts. Front ends send back what they stored with a reply, whichever model wrote it.
MESSAGE_BOOKKEEPING = {
    *("annotations", "id", "metadata", "model", "name", "reasoning", "reasoning_content", "timestamp", "weight"),
    *("cache_control", "prompt_cache_breakpoint"),
}
MAX_NAME_CHARS = 100  # of a name that an error repeats


def check_fields(
    given: Mapping[str, object], applied: Collection[str], bookkeeping: Collection[str] = BOOKKEEPING, path: str = ""
) -> None:
    """Refuse the first field that asks for something and is not applied. `path` leads to the object that has them."""
    for name, value in given.items():
        if value is None or name in applied or name in bookkeeping:
            continue
        param = path + name[:MAX_NAME_CHARS]
        if name not in NEUTRAL_VALUES:
            advice = suggest(name[:MAX_NAME_CHARS], applied)
            raise Refusal(f"There is no field {param}. {advice}", param, "unknown_parameter")
        neutral = NEUTRAL_VALUES[name]
        if value not in neutral:
            advice = f"Leave it out, or send {json.dumps(neutral[0])}." if neutral else "Leave it out."
            raise Refusal(f"{param} is not supported. {advice}", param, "unsupported_parameter")
