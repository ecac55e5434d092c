"""The `/metrics` route: Prometheus metrics, under the names that TGI's dashboards query."""

import time

import prometheus_client
from prometheus_client import CollectorRegistry, Gauge, Histogram
from starlette.responses import Response

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = tuple(2**power for power in range(18))


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        # These three only rise, but a Counter would add "_total" to their names.
        self.requests = Gauge("tgi_request_count", "Generation requests", registry=registry)
        self._successes = Gauge("tgi_request_success", "Those answered", registry=registry)
        self.failures = Gauge("tgi_request_failure", "The others", ["err"], registry=registry)
        self.running = Gauge("tgi_batch_current_size", "Requests in progress", registry=registry)
        self._histograms = [
            Histogram(f"tgi_request_{name}", text, buckets=buckets, registry=registry)
            for name, text, buckets in (
                ("duration", "Seconds for a whole request", _SECONDS),
                ("input_length", "Tokens in a prompt", _TOKENS),
                ("generated_tokens", "Tokens in a reply", _TOKENS),
            )
        ]

    def record_success(self, start: float, input_length: int, generated_tokens: int) -> None:
        """Count an answered request that began when `time.monotonic()` was `start`."""
        self._successes.inc()
        values = (time.monotonic() - start, input_length, generated_tokens)
        for histogram, value in zip(self._histograms, values, strict=True):
            histogram.observe(value)

    async def response(self) -> Response:
        text = prometheus_client.generate_latest(self._registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
