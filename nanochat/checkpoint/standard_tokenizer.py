"""Our tokenizer and chat format as the two files that Hugging Face's `AutoTokenizer` reads."""

import base64
import tempfile
from pathlib import Path

from nanochat.common.files import write_json, write_text
from nanochat.data.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# A chat template gives one string, in which the tokenizer then looks for special tokens. Two marks carry what that
# string could not otherwise say. They are Unicode noncharacters, which are reserved for such internal use.
OPENING = "<|"  # of every special token
ESCAPED_OPENING = "<|\ufdd0"  # keeps a message's text from spelling one. It is undone after they have been looked for.
PART_BOUNDARY = "\ufdd0\ufdd1"  # between two parts of plain text, which we tokenize apart. It gives no token.

# This is `render` of data/conversation.py, in Jinja.
CHAT_TEMPLATE = """\
{%- macro literal(text) -%}
    {{- text | replace('OPENING', 'ESCAPED') -}}
{%- endmacro -%}
{%- macro joined(content) -%}
    {%- set parts = [{'type': 'text', 'text': content}] if content is string else content -%}
    {%- for part in parts -%}
        {{- part.text if part.type == 'text' else raise_exception('Outside a reply, a part must be text.') -}}
    {%- endfor -%}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- set turns = messages[1:] if has_system else messages -%}
{%- if not turns -%}
    {{- raise_exception('The conversation has no user message. Add one.') -}}
{%- endif -%}
{{- '<|bos|>' -}}
{%- for message in turns -%}
    {%- if message.role != loop.cycle('user', 'assistant') -%}
        {{- raise_exception('After any system message, the user and the assistant must take turns.') -}}
    {%- elif message.role == 'user' -%}
        {%- set system = joined(messages[0].content) + '\\n\\n' if has_system and loop.first else '' -%}
        {{- '<|user_start|>' + literal(system + joined(message.content)) + '<|user_end|>' -}}
    {%- elif message.content is string -%}
        {{- '<|assistant_start|>' + literal(message.content) + '<|assistant_end|>' -}}
    {%- else -%}
        {{- '<|assistant_start|>' -}}
        {%- for part in message.content -%}
            {%- if part.type == 'text' -%}
                {{- 'BOUNDARY' if not loop.first and loop.previtem.type == 'text' else '' -}}
                {{- literal(part.text) -}}
            {%- elif part.type == 'python' -%}
                {{- '<|python_start|>' + literal(part.text) + '<|python_end|>' -}}
            {%- elif part.type == 'python_output' -%}
                {{- '<|output_start|>' + literal(part.text) + '<|output_end|>' -}}
            {%- else -%}
                {{- raise_exception('The type of a part must be text, python or python_output.') -}}
            {%- endif -%}
        {%- endfor -%}
        {{- '<|assistant_end|>' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|assistant_start|>' -}}
{%- endif -%}
"""


def write(tokenizer: Tokenizer, folder: Path, is_chat: bool, context: int) -> None:
    template = CHAT_TEMPLATE.replace("OPENING", OPENING).replace("ESCAPED", ESCAPED_OPENING)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|bos|>",
        "eos_token": "<|assistant_end|>" if is_chat else "<|bos|>",  # a document ends where the next one starts
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "chat_template": template.replace("BOUNDARY", PART_BOUNDARY),
    }
    write_text(folder / TOKENIZER, _converted(tokenizer))
    write_json(folder / TOKENIZER_CONFIG, config)


def _converted(tokenizer: Tokenizer) -> str:
    """The JSON of the `tokenizers` library. transformers works out the list of merges from tiktoken's ranks."""
    from tokenizers import normalizers, pre_tokenizers, processors
    from transformers.convert_slow_tokenizer import TikTokenConverter

    stored = tokenizer.to_json()
    tokens = [base64.b64encode(bytes.fromhex(token)).decode() for token in stored["tokens_hex"]]
    special = sorted(stored["special"], key=stored["special"].get)  # they get the next ids, in this order
    with tempfile.TemporaryDirectory() as scratch:  # a new path each time, for tiktoken caches a file by its path
        ranks_file = Path(scratch, "ranks")
        ranks_file.write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)))
        converted = TikTokenConverter(str(ranks_file), stored["pattern"], extra_special_tokens=special).converted()

    converted.normalizer = normalizers.Replace(ESCAPED_OPENING, OPENING)
    split_at_parts = pre_tokenizers.Split(PART_BOUNDARY, behavior="removed")
    converted.pre_tokenizer = pre_tokenizers.Sequence([split_at_parts, *converted.pre_tokenizer])
    converted.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", pair="<|bos|> $A <|bos|>:1 $B:1", special_tokens=[("<|bos|>", tokenizer.bos)]
    )
    return converted.to_str()
