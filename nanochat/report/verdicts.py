"""Which model won, in sentences, and whether the gap could be noise.

There are two kinds of noise. A margin covers the choice of test items. The choice of training seed shows only between
runs of one configuration. So a sentence ranks two methods if each has several seeds, and otherwise only two models.
"""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from nanochat.evals.chat import CHOICE_TASKS
from nanochat.evals.paired import Difference
from nanochat.evals.results import BaseResult, ChatDecoding, ChatResult
from nanochat.report import overfitting, seeds, spread
from nanochat.report.chat_table import ProblemSet, accuracy_margin, group_by_problems
from nanochat.report.comparison import bpb_reference, core_results
from nanochat.report.seeds import Origins


class Contest(NamedTuple):
    """Models that were measured alike."""

    measure: str  # opens each sentence
    scores: dict[str, float]  # by name; higher is better
    origins: Origins

    def are_alike(self, first: str, other: str) -> bool:
        """Whether they are runs of one configuration."""
        both_known = first in self.origins and other in self.origins
        return both_known and self.origins[first].configuration == self.origins[other].configuration

    def by_seed(self, name: str) -> list[float]:
        """The scores of all the seeds of this model's configuration."""
        groups = seeds.groups(self.scores, self.origins)
        group = next(names for names in groups if name in names or self.are_alike(name, names[0]))
        return [self.scores[each] for each in group]

    def verdict(self, first: str, other: str, lead: Difference) -> str:
        """`lead` is how much better `other` is than `first`, with the margin for the choice of items."""
        gap = f"{abs(lead.value):.4f} ± {lead.margin:.4f}"
        both = f"{self.measure}, {first} and {other}"
        if self.are_alike(first, other):
            if self.origins[first].seed == self.origins[other].seed:
                return f"{both} are one configuration on one seed, so their gap of {gap} says nothing about a method."
            return f"{both} differ only in their training seed, so their gap of {gap} is noise."
        of_first = self.by_seed(first)
        of_other = self.by_seed(other)
        if min(len(of_first), len(of_other)) >= spread.FEWEST_SEEDS:
            counts = {f"the method of {first}": len(of_first), f"the method of {other}": len(of_other)}
            return spread.verdict(self.measure, counts, spread.difference(of_first, of_other, lead.margin))
        seed_gap = max(max(self.by_seed(name)) - min(self.by_seed(name)) for name in self.scores)
        if lead.margin < abs(lead.value) <= seed_gap:
            return f"{both} cannot be told apart: their gap is {gap}, and a seed alone made one of {seed_gap:.4f}."
        return spread.verdict(self.measure, {first: 1, other: 1}, lead)


def base_verdicts(results: dict[str, BaseResult], origins: Origins) -> list[str]:
    """Each model against the first: on the tasks, on left-to-right bpb and in training FLOPs.

    A model that has overfitted is not ranked. Where two methods are ranked, one run speaks for all seeds of each.
    """
    overfitted = [name for name, result in results.items() if overfitting.has_overfitted(result)]
    sentences = [f"{overfitting.describe(name, results[name])} It is not ranked." for name in overfitted]
    first, *others = results or [""]
    if first in overfitted:
        return sentences
    first_group, *other_groups = seeds.groups(results, origins) or [[]]
    spoken_for = [name for names in other_groups for name in names[1:]] if len(first_group) > 1 else []
    for name in others:
        if name not in overfitted and name not in spoken_for:
            sentences += _task_verdict(results, name, origins)
            sentences += _bpb_verdict(results, name, origins)
            sentences += _flops_ratio(results, first, name)
    return sentences


def _task_verdict(results: dict[str, BaseResult], other: str, origins: Origins) -> list[str]:
    """One sentence, or none if the model has no difference on the tasks."""
    cores = core_results(results)
    if other not in list(cores)[1:]:
        return []
    first = next(iter(cores))
    core = cores[other]
    measure = f"On the tasks ({core['name']})"
    if core.get("scoring") == "bound" and core["method"] != cores[first]["method"]:
        return [f"{measure}, {first} and {other} were scored by unlike methods. To rank them, drop --scoring=bound."]
    contest = Contest(measure, {name: each["score"] for name, each in cores.items()}, origins)
    return [contest.verdict(first, other, Difference(**core["difference"]))]


def _bpb_verdict(results: dict[str, BaseResult], other: str, origins: Origins) -> list[str]:
    """One sentence, or none unless the model's left-to-right bpb is paired with the reference's."""
    gaps = {}
    for name, result in results.items():
        if "bpb" in result and "difference" in result["bpb"]:
            gaps[name] = result["bpb"]["difference"]
    first = bpb_reference(results)
    if first is None or other not in gaps:
        return []
    leads = {name: -gap["value"] for name, gap in gaps.items()}  # a lower bpb is better
    contest = Contest("At predicting text (left-to-right bpb)", {first: 0.0, **leads}, origins)
    return [contest.verdict(first, other, Difference(leads[other], gaps[other]["margin"]))]


def _flops_ratio(results: dict[str, BaseResult], first: str, other: str) -> list[str]:
    """One sentence, or none unless both models' training FLOPs are known."""
    first_flops = results[first].get("training_flops")
    other_flops = results[other].get("training_flops")
    if not first_flops or not other_flops:
        return []
    return [f"{other} had {other_flops / first_flops:.2f} times {first}'s training FLOPs."]


def chat_verdicts(columns: list[tuple[str, ChatResult]], origins: Origins) -> list[str]:
    """For each task, the two best of the models that took it on the same terms."""
    sentences = []
    for problems, tasks in group_by_problems([result for _, result in columns]).items():
        by_terms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for (name, result), task in zip(columns, tasks, strict=True):
            if task is not None:
                by_terms[_terms(problems.task, result["decoding"])][name].append(task["accuracy"])
        for terms, accuracies in by_terms.items():
            if len(accuracies) > 1:
                sentences.append(_chat_verdict(problems, terms, accuracies, origins))
    return sentences


def _terms(task: str, decoding: ChatDecoding) -> str:
    """In words, the settings that change an accuracy and that every objective has. Multiple choice heeds none."""
    if task in CHOICE_TASKS:
        return "multiple choice"
    parts = [f"pass@{decoding['samples']}", f"up to {decoding['max_tokens']} tokens", f"t {decoding['temperature']:g}"]
    if decoding["temperature"] > 0:
        parts.append(f"top-k {decoding['top_k']}")
    if not decoding["calculator"]:
        parts.append("no calculator")
    return ", ".join(parts)


def _chat_verdict(problems: ProblemSet, terms: str, accuracies: dict[str, list[float]], origins: Origins) -> str:
    """`accuracies` has a figure for each decoding config of each model. A model counts at its best."""
    scores = {name: max(figures) for name, figures in accuracies.items()}
    contest = Contest(f"Of the best two at {problems.task} ({terms})", scores, origins)
    candidates = [names[0] for names in seeds.groups(scores, origins)]  # one for each configuration
    if len(candidates) == 1:
        candidates = list(scores)
    second, best = sorted(candidates, key=lambda name: (statistics.mean(contest.by_seed(name)), name))[-2:]
    margin = math.hypot(accuracy_margin(scores[best], problems.n), accuracy_margin(scores[second], problems.n))
    sentence = contest.verdict(second, best, Difference(scores[best] - scores[second], margin))
    for name in (best, second):
        if len(set(accuracies[name])) > 1:
            sentence += f" {name} counts at the best of {len(accuracies[name])} decoding configs, which favours it."
    return sentence
