"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kvext.scheduling.scheduler import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """Holds the server's Prometheus gauges, counters and histograms."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"kvext_{name}", meaning, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kvext_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"kvext_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self._running = gauge("replies_running", "Replies in the batch")
        self._waiting = gauge("replies_waiting", "Replies that wait for a place in the batch")
        self._places = gauge("queue_places", "Places of --max-queue that requests hold")
        self._used = gauge("cache_used_bytes", "Pages that replies hold")
        self._reserved = gauge("cache_reserved_bytes", "Pages that are held or kept for reuse")
        self._capacity = gauge("cache_capacity_bytes", "What the pool may grow to")
        self._prompt = counter("prompt_tokens", "Tokens of the prompts of all replies")
        self._cached = counter("cached_tokens", "Prompt tokens that were found computed")
        self._generated = counter("generated_tokens", "Tokens of the replies that have ended")
        self._errors = counter("errors", "Requests that were refused or failed", "status")
        self._first = seconds("time_to_first_token", "From joining the queue to the first token")
        self._whole = seconds("reply", "From joining the queue to the reply's end")

    def note_load(self, scheduler: Scheduler) -> None:
        runtime = scheduler.runtime
        stats = runtime.stats()
        n_running = len(scheduler.running())
        self._running.set(n_running)
        self._waiting.set(len(scheduler) - n_running)
        self._used.set(stats.used_bytes)
        self._reserved.set(stats.reserved_bytes)
        self._capacity.set(runtime.rows.pool.capacity * runtime.storage.page_bytes)

    def note_places(self, n_places: int) -> None:
        self._places.set(n_places)

    def note_start(self, n_prompt: int, n_cached: int, seconds: float) -> None:
        self._prompt.inc(n_prompt)
        self._cached.inc(n_cached)
        self._first.observe(seconds)

    def note_end(self, n_tokens: int, seconds: float) -> None:
        self._generated.inc(n_tokens)
        self._whole.observe(seconds)

    def note_error(self, status: int) -> None:
        self._errors.labels(status).inc()
