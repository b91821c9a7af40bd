"""What a table says about a model, and what its saved results are tied to."""

import importlib
import sys

import pytest
from helpers import train

from nanochat.checkpoint import catalog
from nanochat.evals import evaluated_model
from nanochat.objectives import OBJECTIVES

OWN_OBJECTIVE = """
from nanochat.objectives.ar import Autoregressive
from {package}own_constants import SCALE

class Own(Autoregressive):
    pass
"""


@pytest.mark.parametrize("package", ["", "own_package."])
def test_an_objective_outside_the_package_is_known_by_its_code(small, tmp_path, monkeypatch, package):
    train()
    folder = tmp_path / "code" / package.rstrip(".")
    folder.mkdir(parents=True)
    (folder / "own_objective.py").write_text(OWN_OBJECTIVE.format(package=package))
    (folder / "own_constants.py").write_text("SCALE = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.setitem(OBJECTIVES, "ar", importlib.import_module(f"{package}own_objective").Own)

    def identity_after(file, line):
        with (folder / file).open("a") as source:
            source.write(line + "\n")
        return evaluated_model.identity(catalog.find())

    try:
        first = identity_after("own_objective.py", "")
        assert identity_after("own_objective.py", "# a comment") == first
        second = identity_after("own_objective.py", "Own.loss_is_bound = True")
        third = identity_after("own_constants.py", "SCALE = 2")
        assert len({first, second, third}) == 3
    finally:
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]


def test_a_table_tells_a_model_with_short_rows_from_one_without(small):
    flags = ["--objective=diffusion", "--max-seq-len=128", "--total-batch-size=512", "--device-batch-size=4"]
    train(*flags, "--num-iterations=1", "--model-tag=with")
    train(*flags, "--num-iterations=1", "--model-tag=without", "--short-share=0")
    assert evaluated_model.facts_of(catalog.find("with"))["recipe"] == "plain MDLM, 10% short rows"
    assert evaluated_model.facts_of(catalog.find("without"))["recipe"] == "plain MDLM"
