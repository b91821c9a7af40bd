from helpers import TINY, python

from nanochat.checkpoint import catalog

# Python raises ImportError for a module whose entry is None.
SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "jinja2", "rich", "rustbpe", "datasets", "wandb", "fastapi"]))
sys.modules.update(dict.fromkeys(["tokenizers", "transformers"]))
from scripts import base_train, chat_rl, chat_sft
base_train.main(sys.argv[1:])
"""


def test_training_runs_without_the_libraries_of_other_commands(small):
    python("-c", SCRIPT, *TINY, "--eval-every=4", "--sample-every=4")
    assert catalog.find().step == 4
