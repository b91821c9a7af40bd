"""AutoTokenizer gives our ids from an export."""

import random

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from nanochat.checkpoint import standard_tokenizer
from nanochat.data import conversation
from nanochat.data.tokenizer import SPECIAL_TOKENS, SPLIT_PATTERN, Tokenizer
from scripts import export

SPELLINGS = [f"<|{name}|>" for name in SPECIAL_TOKENS]
PIECES = [
    *(
        "Mia",
        " lives",
        " the",
        "The",
        "a",
        "b",
        "aa",
        "'s",
        "'LL",
        "'Ve",
        "'ſ",
        "’t",
        "_",
        ".",
        "?!",
        "...",
        "{{",
        "%}",
    ),
    *("0", "7", "12", "345", "٣٤٥", "½", "Ⅷ", "１２"),
    *(
        " ",
        "  ",
        "     ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        "\x0b",
        "\x1c",
        "\x85",
        "\xa0",
        "\u2003",
        "\u2028",
        "\u3000",
    ),
    *(
        "é",
        "e\u0301",
        "ß",
        "İ",
        "ﬁ",
        "Привет",
        "模型",
        "नमस्ते",
        "שלום",
        "🙂",
        "👩‍👩‍👧",
        "\u200b",
        "\ufeff",
        "\ufffd",
        "\x00",
    ),
    *("<", "|", "<|", "|>", "bos|>", "<<1+1=2>>", *SPELLINGS),
]


def awkward_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(12)))


def awkward_conversation(rng):
    messages = [{"role": "system", "content": awkward_text(rng)}] if rng.random() < 0.5 else []
    for index in range(rng.randrange(1, 6)):
        content = awkward_text(rng)
        if index % 2 and rng.random() < 0.7:
            types = rng.choices(list(conversation.PART_FORMATS), k=rng.randrange(5))
            content = [{"type": each, "text": awkward_text(rng)} for each in types]
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    return messages


def assert_same_ids(ours, theirs):
    rng = random.Random(0)
    assert len(theirs) == ours.vocab_size
    for _ in range(1000):
        text = awkward_text(rng)
        assert theirs.encode(text, split_special_tokens=True) == ours.encode_document(text), ascii(text)
        assert theirs.decode(ours.encode(text)) == text
        if not any(spelling in text for spelling in SPELLINGS):
            assert theirs.encode(text, add_special_tokens=False) == ours.encode(text), ascii(text)
    for _ in range(200):
        messages = awkward_conversation(rng)
        tokens, _ = conversation.render(ours, messages, max_tokens=None)
        assert theirs.apply_chat_template(messages)["input_ids"] == tokens, ascii(messages)
        last = messages[-1]
        if last["role"] == "user":
            prompt = theirs.apply_chat_template(messages, add_generation_prompt=True)
        else:  # a prefill, which transformers can continue only if it is text that needs no escape
            last["content"] = awkward_text(rng).replace("<", "")
            prompt = theirs.apply_chat_template(messages, continue_final_message=True)
        assert prompt["input_ids"] == conversation.reply_prompt(ours, messages), ascii(messages)


@pytest.mark.parametrize("pattern", [SPLIT_PATTERN, SPLIT_PATTERN.replace("{1,2}", "{1,3}")])
def test_a_tokenizer_with_merges_of_awkward_text_keeps_its_ids_and_its_own_pattern(tmp_path, pattern):
    rng = random.Random(1)
    stored = Tokenizer.train((awkward_text(rng) for _ in range(5000)), 1500).to_json()
    ours = Tokenizer.from_json(stored | {"pattern": pattern})
    standard_tokenizer.write(ours, tmp_path, is_chat=True, context=10_000)
    assert_same_ids(ours, AutoTokenizer.from_pretrained(tmp_path))


def test_an_export_of_nanochats_own_files_has_its_ids(upstream, tmp_path):
    export.main([f"--out={tmp_path / 'out'}"])
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert_same_ids(Tokenizer.load(), theirs)
    assert theirs.eos_token_id == theirs.bos_token_id == Tokenizer.load().bos


def test_a_chat_model_ends_its_turn_and_refuses_what_we_refuse(chatty, tmp_path):
    export.main(["-g", "sft/diffusion-d2", f"--out={tmp_path / 'out'}"])
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    special = Tokenizer.load().special
    assert theirs.eos_token_id == special["assistant_end"]
    # As the docs say, outside a chat template a spelling is the token unless the caller asks otherwise.
    assert theirs.encode("<|user_end|>") == [special["bos"], special["user_end"]]
    user = {"role": "user", "content": "Hi"}
    image = {"role": "assistant", "content": [{"type": "image"}]}
    system = user | {"role": "system"}
    parts = {"content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}
    assert theirs.apply_chat_template([system | parts, user | parts]) == theirs.apply_chat_template([system, user])
    for messages in ([user, user], [system], [user, image], [image | {"role": "user"}]):
        with pytest.raises(TemplateError, match="must|no user message"):
            theirs.apply_chat_template(messages)
