"""A network together with the objective that it was trained under: what the rest of the code calls a model."""

from collections.abc import Container, Iterator, Sequence
from functools import partial

from torch import Tensor

from nanochat.inference.batching import PaddedRows, PrefixTrees, logits_of_padded_rows
from nanochat.inference.decoding import Decoder, Forward
from nanochat.inference.forward import CachedForward, WholeTextForward, cheap_tokens
from nanochat.inference.scoring import Backend, Scorer
from nanochat.inference.sequence import GenerationRequest, Update
from nanochat.model import graphs
from nanochat.model.gpt import GPT
from nanochat.objectives.batch import Batch
from nanochat.objectives.protocol import Objective


class LanguageModel:
    def __init__(self, network: GPT, objective: Objective):
        self.network = network
        self.objective = objective
        self.scorer = Scorer(objective, self._scoring_backend())
        # The same weights as an exact AR model, if they are one too.
        self.causal_stream = LanguageModel(network, objective.causal_stream) if objective.causal_stream else None
        self._spare_forward: Forward | None = None  # kept between calls for the sake of its CUDA graphs

    def _scoring_backend(self) -> Backend:
        if self.objective.causal:
            return PrefixTrees(self.network)
        return PaddedRows(partial(logits_of_padded_rows, self.network), self.network.device)

    def parallel_stream(self, with_masks: bool) -> "LanguageModel | None":
        """The same weights under the likelihood of their draft head, if they have one."""
        objective = self.objective.parallel_stream(with_masks)
        return LanguageModel(self.network, objective) if objective else None

    def loss(self, batch: Batch) -> Tensor:
        return self.objective.loss(self.network, batch)

    def new_forward(self) -> Forward:
        """What runs the passes of one Decoder."""
        if self.objective.causal:
            return CachedForward(self.network, self.objective.lookahead)
        return WholeTextForward(self.network)

    def decode(self, requests: Sequence[GenerationRequest], abandoned: Container[int] = ()) -> Iterator[Update]:
        """Each request's state before its first pass, and after each. Closing the iterator stops the work.

        To stop one request alone, the reader adds its row to `abandoned`.
        """
        forward = self._spare_forward or self.new_forward()
        self._spare_forward = None  # taken, in case two of these iterators are read in turn
        decoder = Decoder(self.objective, forward, cheap_tokens(self.network))
        try:
            for request in requests:
                yield decoder.add(request)
            while decoder.live:
                for update in decoder.step():
                    yield update
                    if update.row in abandoned:
                        decoder.remove(update.row)
        finally:
            if self.network.device.type in graphs.GRAPH_DEVICES:
                self._spare_forward = forward

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Update]:
        """Each request's last update."""
        finished = [update for update in self.decode(requests) if update.finish]
        return sorted(finished, key=lambda update: update.row)
