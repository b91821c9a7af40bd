"""What diffusion gained in forward passes, and what that did to its quality and its speed, in sentences."""

from collections.abc import Mapping

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.evals.paired import Z_95
from nanochat.evals.results import RecordedDecoding
from nanochat.report import glossary

DecodingByModel = dict[str, list[RecordedDecoding]]  # on one test
DEFAULT_WAY = "default"


def sentences(results: DecodingByModel, models: Mapping[str, Checkpoint]) -> list[str]:
    """For each model that is not AR, under its default decoding and under the config that took the fewest passes.

    It is held against the first AR model of the same stage that took this test. `models` are by name.
    """
    written = {name: [each for each in found if each["tokens_a_pass"] > 0] for name, found in results.items()}
    names = [name for name in written if written[name]]
    ar_names = [name for name in names if glossary.is_autoregressive(models[name].objective)]
    found = []
    for name in names:
        if name in ar_names:
            continue
        reference = next((each for each in ar_names if models[each].source == models[name].source), None)
        fewest_passes = max(written[name], key=lambda result: result["tokens_a_pass"])
        default = [result for result in written[name] if result["way"] == DEFAULT_WAY]
        for result in default if fewest_passes in default else [*default, fewest_passes]:
            way = "its default decoding" if result["way"] == DEFAULT_WAY else result["way"]
            opening = f"With {way}, {name} wrote {result['tokens_a_pass']:.2f} tokens a forward pass"
            if reference:
                found.append(opening + _against(result, reference, written[reference][0]))
            else:
                found.append(f"{opening}. {_quality(result)} No AR model took this test.")
    return found


def _against(result: RecordedDecoding, ar_name: str, ar: RecordedDecoding) -> str:
    """AR's own figure is used, and not 1, since the tokens that the calculator writes cost no pass."""
    fraction = ar["tokens_a_pass"] / result["tokens_a_pass"]
    text = f", and {ar_name} (AR) {ar['tokens_a_pass']:.2f}: it needed {fraction:.0%} of AR's passes a token. "
    text += _quality(result, ar)
    if result["batch_size"] == ar["batch_size"]:
        text += f" It wrote {result['tokens_a_second']:.0f} tokens a second, and AR {ar['tokens_a_second']:.0f}."
    return text


def _quality(result: RecordedDecoding, ar: RecordedDecoding | None = None) -> str:
    if "perplexity" not in result:
        of_ar = f", and {ar['accuracy']:.1%} of AR's" if ar else ""
        return f"{result['accuracy']:.1%} of its replies were exactly right{of_ar}."
    of_ar = f", and AR's {_perplexity(ar)}" if ar else ""
    return f"Its text has a perplexity of {_perplexity(result)}{of_ar} (lower reads better, unless it repeats itself)."


def _perplexity(result: RecordedDecoding) -> str:
    return f"{result['perplexity']:.1f} ± {Z_95 * result['perplexity_standard_error']:.1f}"
