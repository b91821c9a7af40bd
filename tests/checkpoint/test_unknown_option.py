"""A checkpoint whose recipe has an option that this version lacks, in every command that opens one."""

import json
import shlex

import pytest
from helpers import TINY, read_json

from scripts.__main__ import main

COMMANDS = [
    "base_eval -g diffusion-d2 --eval=bpb",
    "compare d2 diffusion-d2 --only=bpb",
    "compare sft/diffusion-d2 --only=chat",
    f"base_train {' '.join(TINY)} --max-seq-len=64 --objective=diffusion --resume-from-step=4",
    "chat_sft -g diffusion-d2 --overwrite --data={base}/chat/train.jsonl",
    "chat_rl -g diffusion-d2 --data={base}/chat/train.jsonl",
    "chat_eval -g diffusion-d2",
    "generate -g diffusion-d2 -p Mia",
    "chat_cli -g diffusion-d2 -p Hello",
    "chat_web -g diffusion-d2 --port=0",
    "decode_eval diffusion-d2 --judge=d2",
    "infer_bench -g diffusion-d2",
    "export -g diffusion-d2 --out={base}/out",
]


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_the_option_is_named(chatty, line):
    for path in chatty.glob("*_checkpoints/diffusion-d2/meta_*.json"):
        meta = read_json(path)
        meta["recipe"]["warp"] = 0.5
        meta["user_config"]["warp"] = 0.5
        path.write_text(json.dumps(meta))
    with pytest.raises(SystemExit, match="the option warp, which this code does not have"):
        main(shlex.split(line.format(base=chatty)))


@pytest.mark.parametrize(
    ("part", "key", "named"), [("recipe", "noise_schedule", "noise_schedule=sqrt"), ("model_config", "warp", "warp")]
)
def test_so_is_an_unknown_value_or_part_of_the_network(chatty, part, key, named):
    for path in chatty.glob("base_checkpoints/diffusion-d2/meta_*.json"):
        meta = read_json(path)
        meta[part][key] = "sqrt"
        path.write_text(json.dumps(meta))
    with pytest.raises(SystemExit, match=f"the option {named}, which this code does not have"):
        main(["generate", "-g", "diffusion-d2", "-p", "Mia"])
