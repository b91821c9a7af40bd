"""The model card. tests/checkpoint/test_export.py checks the scores in it."""

import yaml
from huggingface_hub import ModelCard

from nanochat.checkpoint import catalog
from nanochat.report.model_card import model_card


def test_a_base_models_card_has_its_cost_and_keeps_its_name_as_text(chatty):
    (chatty / "base_checkpoints" / "d2").rename(chatty / "base_checkpoints" / "<b>{{x}}*")
    before, front_matter, body = model_card(catalog.find("<b>{{x}}*")).split("---\n")
    assert before == ""
    assert yaml.safe_load(front_matter)["library_name"] == "nanochat-diffusion"
    assert r"# \<b\>{{x}}\*" in body
    assert "It was trained on 1.02K tokens" in body
    assert 'model.generate("Hello")' in body
    assert body.endswith("## Scores\n\nNone had been measured when it was exported.\n")


def test_a_chat_models_card_shows_how_to_chat(chatty):
    card = model_card(catalog.find("sft/diffusion-d2"))
    assert "A chat model from" in card
    assert 'model.chat("Hello")' in card
    assert "FLOPs" not in card


def test_the_hub_reads_the_metadata_and_finds_no_claim_that_only_the_author_can_make(chatty):
    card = ModelCard(model_card(catalog.find("sft/diffusion-d2")))
    assert card.data.to_dict() == {
        "library_name": "nanochat-diffusion",
        "pipeline_tag": "text-generation",
        "tags": ["nanochat", "diffusion-lm", "conversational"],
    }
    assert "bash install.sh" in card.text
    assert "Its method is diffusion" in card.text
