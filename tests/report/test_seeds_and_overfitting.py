"""`compare` judges a method by all its seeds, and never by a step at which it had overfitted."""

from helpers import QUICK_EVAL, train

from nanochat.checkpoint import catalog
from nanochat.evals.paired import Difference
from nanochat.report import overfitting, seeds, verdicts
from nanochat.report.seeds import Origin
from nanochat.report.validations import read_validations
from scripts import compare

ORIGINS = {"a1": Origin("a", 1), "a2": Origin("a", 2), "b1": Origin("b", 1), "b2": Origin("b", 2)}


def verdict_on(scores, origins=ORIGINS):
    contest = verdicts.Contest("Here", dict(zip(ORIGINS, scores, strict=True)), origins)
    return contest.verdict("a1", "b1", Difference(scores[2] - scores[0], 0.01))


def test_two_methods_are_ranked_by_the_spread_of_their_seeds():
    assert "the method of b1 is ahead of the method of a1 by 1.0000" in verdict_on([0, 0.01, 1, 1.01])
    assert "cannot be told apart" in verdict_on([0, 0.9, 1, 0.3])


def test_one_seed_under_two_names_is_one_seed():
    assert "one seed each" in verdict_on([0, 0, 1, 1], ORIGINS | {"a2": Origin("a", 1)})


def test_compare_ranks_the_best_step_of_a_run_that_overfitted(small, capsys):
    limited = [
        "--unique-tokens=256",
        "--num-iterations=30",
        "--eval-every=3",
        "--embedding-lr=3",
        "--unembedding-lr=0.3",
    ]
    train(*limited)
    train(*limited, "--seed=1", "--model-tag=reseeded")
    train("--model-tag=brief")
    compare.main(["d2", "reseeded", "brief", "--only=bpb", *QUICK_EVAL])
    output = " ".join(capsys.readouterr().out.split())
    assert "d2 (overfitted)" in output and "left-to-right − d2@best" in output
    assert "The row of d2@best also has reseeded@best." in output
    assert "The row of d2 " not in output
    [path] = small.glob("base_eval/*.html")
    verdict_list = path.read_text().split("</ul>")[0]
    assert verdict_list.count("It is not ranked.") == 2
    assert verdict_list.count("At predicting text") == 2  # reseeded@best and brief

    assert overfitting.with_best_steps(["d2@30", "brief"]) == ["brief", "d2@30"]
    assert [each.epochs for each in read_validations(catalog.find("d2@best"))][:1] == [3]
    assert seeds.origins([catalog.find("d2")]) == {}


def test_many_epochs_without_a_validation_are_noted():
    [note] = overfitting.notes({"blind": {"epochs": 8.0}, "once": {"epochs": 0.9}})
    assert note.startswith("blind read its text 8 times")
