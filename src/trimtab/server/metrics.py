"""The server's Prometheus metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

Family = TypeVar("Family", Counter, Histogram)
_BUCKET_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
BACKEND_METRICS = {
    "loaded": (GaugeMetricFamily, "1 for a model that is in memory, and 0 for one that is not."),
    "failed": (GaugeMetricFamily, "1 for a local model that has failed, and takes no more requests."),
    "waiting": (GaugeMetricFamily, "Prompts that wait for a slot, or streams for an upstream's first event."),
    "running": (GaugeMetricFamily, "Slots in use, or streams that an upstream is answering."),
    "engine_seconds": (CounterMetricFamily, "Time in the model's forward pass."),
    "sampling_seconds": (CounterMetricFamily, "Time in sampling, masks, detokenizing and stops."),
}


class Metrics(Collector):
    """`gauges` gives each model's. With `by_model`, those of a model have a label for it."""

    def __init__(self, gauges: Callable[[], Mapping[str, Mapping[str, float]]], *, by_model: bool = False) -> None:
        self.by_model = by_model
        self._gauges = gauges
        self._series: dict[object, Any] = {}  # Finding one by its labels is slow.
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        shared: dict[str, Any] = {"namespace": "trimtab", "registry": self._registry}

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, self._with_model(labels, "model"), **shared)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(name, description, self._with_model((), "model"), buckets=_BUCKET_SECONDS, **shared)

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.refusals = counter("refusals", "Faults for which a request was refused.", "knob")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were evaluated.")
        self.cached_tokens = counter("cached_tokens", "Tokens in prompts that the cache already held.")
        self.output_tokens = counter("output_tokens", "Tokens generated, also by choices that were cut off.")
        self.drafted_tokens = counter("drafted_tokens", "Tokens that were guessed ahead, by choices that finished.")
        self.accepted_draft_tokens = counter("accepted_draft_tokens", "Drafted tokens that were then drawn.")
        self.unrecorded = Counter("unrecorded_requests", "Requests that --record failed to write.", **shared)
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.per_token = histogram("time_per_token_seconds", "For each choice, the mean time between its tokens.")

    def series(self, metric: Family, model: str, *labels: object) -> Family:
        key = (metric, model, labels)
        if key not in self._series:
            values = self._with_model(tuple(map(str, labels)), model)
            self._series[key] = metric.labels(*values) if values else metric
        series: Family = self._series[key]
        return series

    def collect(self) -> Iterator[Metric]:
        models = self._gauges()
        for name, (kind, description) in BACKEND_METRICS.items():
            family = kind(f"trimtab_{name}", description, labels=self._with_model((), "model"))
            for model, gauges in models.items():
                if name in gauges:
                    family.add_metric(self._with_model((), model), gauges[name])
            if family.samples:
                yield family

    def _with_model(self, labels: tuple[str, ...], model: str) -> tuple[str, ...]:
        return (*labels, model) if self.by_model else labels

    def render(self) -> bytes:
        return generate_latest(self._registry)
