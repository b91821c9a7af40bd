"""What a table must say about models that started from another's weights, and about chat models among base models."""

from collections import defaultdict

from nanochat.evals.results import BaseResult


def notes(results: dict[str, BaseResult]) -> list[str]:
    """For under a table: which columns are chat models, and which began with another model's weights."""
    found = [
        f"{name} is a chat model. Here it reads plain text, without its chat template."
        for name, result in results.items()
        if result.get("is_chat")
    ]
    children = defaultdict(list)
    for name, result in results.items():
        if "conversion" in result:
            conversion = result["conversion"]
            children[conversion["parent"], conversion["parent_is_chat"]].append(name)
    for (parent, parent_is_chat), names in children.items():
        kind = "chat" if parent_is_chat else "base"
        note = (
            f"{' and '.join(names)} began with the weights of the {kind} model {parent} and trained further, "
            f"perhaps on other text. So a comparison with {parent} is not one at equal compute."
        )
        if results[names[0]].get("training_flops") is None:
            note += f" The training of {parent} is not wholly on record, so the totals are unknown (?)."
        found.append(note)
    return found
