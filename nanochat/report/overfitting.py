"""A run that got worse towards its end. Its last step is no measure of its method, and a table must say so."""

from nanochat.checkpoint import best, catalog
from nanochat.evals.evaluated_model import facts_of
from nanochat.evals.results import BaseResult, ModelFacts

# Validation that has risen by this fraction of its lowest figure is more than the jitter between two steps.
LEAST_RISE = 0.005
MANY_EPOCHS = 2  # from here on, a run that was never validated may have overfitted unseen


def has_overfitted(facts: ModelFacts) -> bool:
    last = facts.get("last_val_bpb")
    lowest = facts.get("min_val_bpb")
    return last is not None and lowest is not None and last > (1 + LEAST_RISE) * lowest


def with_best_steps(names: list[str]) -> list[str]:
    """Put TAG@best before each TAG that has overfitted, if the run kept that step. TAG@STEP gains none.

    All models are compared with the first, so that is the first one that has not overfitted.
    """
    result = []
    overfitted = set()
    for name in names:
        checkpoint = catalog.find(name, quiet=True)
        if has_overfitted(facts_of(checkpoint)):
            overfitted.add(name)
            step = best.best_step(checkpoint)
            has_best = step is not None and best.at_step(checkpoint.folder, step) is not None
            if has_best and not checkpoint.suffix and name + catalog.BEST not in names:
                result.append(name + catalog.BEST)
        result.append(name)
    sound = [name for name in result if name not in overfitted]
    if sound:
        result.remove(sound[0])
    return sound[:1] + result


def marked(name: str, facts: ModelFacts) -> str:
    """The heading of a model's column."""
    return f"{name} (overfitted)" if has_overfitted(facts) else name


def describe(name: str, facts: ModelFacts) -> str:
    rise = f"{facts['min_val_bpb']:.4f} to {facts['last_val_bpb']:.4f}"
    return f"{name} is past its best: its validation bpb rose from {rise}, so this step understates its method."


def notes(results: dict[str, BaseResult]) -> list[str]:
    found = []
    for name, result in results.items():
        if has_overfitted(result):
            found.append(describe(name, result))
        elif result.get("last_val_bpb") is None and (result.get("epochs") or 0) >= MANY_EPOCHS:
            found.append(
                f"{name} read its text {result['epochs']:.3g} times and was never validated, so it may have "
                "overfitted. Train it with a positive --eval-every to keep its best step."
            )
    return found
