"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.frontend.frontend import Frontend
from forerun.frontend.handle import Handle
from forerun.frontend.reply import Stats

_SECONDS = tuple(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5))
_COUNTED = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that were found in the prefix cache.",
    "new_tokens": "Tokens of replies.",
    "drafted": "Draft tokens that the target has verified.",
    "accepted": "Draft tokens that were accepted.",
    "target_passes": "Passes of the target after a reply's first token, counted for each reply in them.",
}


class Metrics:
    def __init__(self, frontend: Frontend) -> None:
        self.in_flight: set[Handle] = set()
        self.submitted = 0  # all that were ever in flight
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "forerun_requests", "By their status; 499 if the client left.", ["status"], registry=registry
        )
        self._counters = {
            name: Counter(f"forerun_{name}", text, registry=registry) for name, text in _COUNTED.items()
        }
        self._drafted = self._accepted = 0
        gauges = {
            "waiting": (
                "Sequences in the queue.",
                lambda: frontend.load.waiting + sum(handle.unscheduled for handle in self.in_flight),
            ),
            "running": ("Sequences that share the passes.", lambda: frontend.load.running),
            "cache_bytes": (
                "Memory that the KV caches may be holding.",
                lambda: frontend.load.kv_cache_bytes,
            ),
            "acceptance": ("Accepted over drafted, so far.", lambda: self._accepted / max(1, self._drafted)),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"forerun_{name}", text, registry=registry).set_function(read)
        self.request_seconds, self._first_token_seconds, self._token_seconds = (
            Histogram(f"forerun_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("request", "From a request's arrival to its last token."),
                ("first_token", "From a request's arrival to a reply's first token."),
                ("token", "A reply's mean time for each later token."),
            )
        )

    def count(self, stats: Stats, seconds: float) -> None:
        """A reply that ended `seconds` after its request arrived."""
        for name, counter in self._counters.items():
            counter.inc(getattr(stats, name))
        self._drafted += stats.drafted
        self._accepted += stats.accepted
        self._first_token_seconds.observe(seconds - stats.decode_seconds)
        if stats.new_tokens > 1:
            self._token_seconds.observe(stats.decode_seconds / (stats.new_tokens - 1))
