"""What a model can verify, found at load by comparing passes of each shape with one over a whole text."""

from collections.abc import Callable, Sequence

import torch

from forerun.decoding.engine import KEPT, DraftShapes, EncoderInput, chain_parents
from forerun.engines.transformers.cache import TorchCache
from forerun.engines.transformers.network import Network
from forerun.errors import ForerunError, one_line

_LENGTH, _LEAD = 12, 5
_DECOYS = 6
# Of the logits' standard deviation. Rounding stays below these, and a lost state or a wrong mask does not.
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 2e-3}
_LOW_PRECISION_TOLERANCE = 0.25
_LEAST_NOISE, _NOISE_MARGIN = 5e-6, 4


class _Trials:
    """Each gives the logits of the text's rows after its lead, by another way."""

    def __init__(self, network: Network) -> None:
        self._network = network
        ids = torch.randint(network.vocab_size, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
        self._text, self._decoys = ids.tolist()

    def whole(self) -> torch.Tensor:
        return _extend(self._open(False), self._text)[_LEAD:]

    def singly(self) -> torch.Tensor:
        cache = self._led(False)
        # Another sequence in between shows a model that keeps its state in its modules.
        _extend(self._open(False), self._decoys[:2])
        return torch.cat([_extend(cache, [token]) for token in self._text[_LEAD:]])

    def chains(self) -> torch.Tensor:
        cache = self._led(True)
        first = _extend(cache, self._text[_LEAD : _LEAD + 2], self._decoys[:3])
        return torch.cat([first, _extend(cache, self._text[_LEAD + 2 :])])

    def chunks(self) -> torch.Tensor:
        """A prompt's second chunk has no logits, so only the last rows can be compared."""
        cache = self._led(True)
        cache.run(self._text[_LEAD : _LEAD + 2], chain_parents(2), 0)
        cache.keep(range(2))
        return _extend(cache, self._text[_LEAD + 2 :])

    def trees(self) -> torch.Tensor:
        """The text's rows follow some decoys, which are their siblings, and the last two follow a `keep`."""
        cache, path = self._led(True), self._text[_LEAD:-2]
        parents = [*chain_parents(_DECOYS), KEPT, *range(_DECOYS, _DECOYS + len(path) - 1)]
        logits = cache.run(self._decoys[:_DECOYS] + path, parents, len(path))
        cache.keep(range(_DECOYS, len(parents)))
        return torch.cat([logits, _extend(cache, self._text[-2:])])

    def _open(self, rolls_back: bool) -> TorchCache:
        encoder_input = self._network.encoder and EncoderInput(tuple(self._decoys[:3]))
        return TorchCache(self._network, encoder_input, rolls_back=rolls_back)

    def _led(self, rolls_back: bool) -> TorchCache:
        cache = self._open(rolls_back)
        _extend(cache, self._text[:_LEAD])
        return cache


def _extend(cache: TorchCache, tokens: Sequence[int], wrong: Sequence[int] = ()) -> torch.Tensor:
    count = len(tokens) + len(wrong)
    logits = cache.run([*tokens, *wrong], chain_parents(count), count)
    cache.keep(range(len(tokens)))
    return logits[: len(tokens)]


def probe(network: Network) -> DraftShapes:
    trials = _Trials(network)
    try:
        expected, singly = trials.whole().float(), trials.singly()
    except Exception as error:  # The model's code may raise anything.
        raise ForerunError(f"The model fails on a short text ({one_line(error)}); use another.") from error
    if not expected.isfinite().all():
        raise ForerunError(
            "The model gave NaN or infinite logits; its weights are damaged, or overflow its dtype."
        )
    if not expected.any():
        raise ForerunError("The model gave only zeros as logits; its weights are damaged, so get it again.")

    def gap(logits: torch.Tensor) -> float:
        # The median, since rounding can send one row to another expert.
        last = expected[-len(logits) :]
        return float(((logits - last).std(1) / last.std(1).clamp(min=1e-30)).median())

    def agrees(trial: Callable[[], torch.Tensor], bound: float) -> bool:
        try:
            return gap(trial()) <= bound
        except Exception:
            return False

    noise = gap(singly)
    if not noise <= _TOLERANCE.get(network.dtype, _LOW_PRECISION_TOLERANCE):
        raise ForerunError(
            "The model's logits change when it runs a text token by token beside another, so it is no "
            "causal language model with a KV cache of its own; use another."
        )
    bound = _NOISE_MARGIN * max(noise, _LEAST_NOISE, torch.finfo(network.dtype).eps)
    if not agrees(trials.chains, bound):
        return "none"
    if not agrees(trials.chunks, bound):
        # As with Mamba, whose fast scan always starts from nothing.
        network.resumes_scans = False
        return "chains" if agrees(trials.chunks, bound) else "none"
    return "trees" if network.may_run_trees and agrees(trials.trees, bound) else "chains"
