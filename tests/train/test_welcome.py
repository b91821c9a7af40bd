"""What a model carries for the chat page's welcome."""

import pytest
from helpers import CPU, settings_of

from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.common.files import write_jsonl
from nanochat.engine import Engine
from nanochat.train.chat_settings import RlSettings, SftSettings
from scripts import chat_rl, chat_sft


def test_rl_takes_them_from_the_fine_tuned_model(chatty, tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write_jsonl(tmp_path / "q.jsonl", [{"messages": messages}])
    flags = ["--num-iterations=1", f"--data={tmp_path / 'q.jsonl'}", f"--val-data={tmp_path / 'q.jsonl'}"]
    welcome = ["--description=It greets.", "--infill-example", "One day", " a kite."]
    chat_sft.main([*flags, *welcome, "-g", "base/d2", "--out-tag=greeter", "--eval-tokens=512"])
    rollouts = ["--examples-per-step=1", "--num-samples=2", "--max-new-tokens=2", "--eval-every=-1"]
    chat_rl.main([*flags, *rollouts, "-g", "greeter"])
    for name in ("sft/greeter", "rl/greeter"):
        engine = Engine.load(catalog.find(name), CPU)
        assert (engine.description, engine.infill_example) == ("It greets.", ["One day", " a kite."])


@pytest.mark.parametrize("kind", [SftSettings, RlSettings])
def test_a_run_that_began_without_them_resumes_with_them(kind):
    began = kind().to_json()
    del began["description"], began["infill_example"]
    assert kind(description="It greets.", infill_example=["a", "b"]).changes_since({"user_config": began}) == []


def test_a_config_gives_an_example_as_a_list_of_two():
    assert settings_of("--config=demo").infill_example == ["One day Ben", " a kite."]
    with pytest.raises(UserError, match="a list of 2"):
        settings_of("--config=demo", '--set=base_train.infill-example=["One day"]')
