"""Prometheus metrics. They need the `metrics` extra, and docs/operating.md lists them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import final

import trio

from ._api.layer import ByteCounts, Messenger, count_bytes, is_open
from ._errors import ConfigError
from ._statistics import ConnectionStatistics

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    cure = "messenger.metrics needs prometheus-client: pip install 'trio-messenger[metrics]'"
    raise ImportError(cure) from error

__all__ = ["Collector"]

_SCRAPE_TIMEOUT = 5.0  # Prometheus gives up after 10
_CARD = "transport", "device", "netdev"
_GAUGES = {
    "up": ("1 while it is open and its event loop answers.", ()),
    "connections": ("Open connections.", ()),
    "channels": ("Open channels.", ()),
    "rails": ("Rails, by local card and state.", (*_CARD, "state")),
    "rtt_seconds": ("The longest round trip among the active rails to a peer.", ("peer",)),
    "tcp_fallback": ("Connections whose payload is on TCP, and why.", ("peer", "reason")),
}
_COUNTERS = {
    "sent_bytes": ("Bytes of channels' traffic sent, by local card.", _CARD),
    "received_bytes": ("Bytes of channels' traffic received, by local card.", _CARD),
}


@dataclass(frozen=True, slots=True)
class _Reading:
    up: bool
    connections: tuple[ConnectionStatistics, ...]
    counts: ByteCounts


def _read(messenger: Messenger) -> _Reading:
    return _Reading(is_open(messenger), messenger.statistics().connections, count_bytes(messenger))


@final
class Collector(registry.Collector):
    """Reports on messengers with different names. Make it in their trio thread, and register it.

    Any thread may scrape it.
    """

    def __init__(self, *messengers: Messenger) -> None:
        if len({each.name for each in messengers}) < len(messengers):
            raise ConfigError("metrics are labelled by name, so give each messenger its own")
        self._messengers = messengers
        self._token, self._thread = trio.lowlevel.current_trio_token(), threading.current_thread()
        self._refresh()

    def _refresh(self) -> None:
        self._latest = {each.name: _read(each) for each in self._messengers}

    def _readings(self) -> dict[str, _Reading]:
        """Only the trio thread may look at a messenger. If it will not, the counters stand."""
        done = Future[None]()

        def refresh() -> None:
            try:
                self._refresh()
                done.set_result(None)
            except Exception as error:  # it would otherwise crash trio
                done.set_exception(error)

        try:
            if threading.current_thread() is self._thread:
                refresh()
            else:
                self._token.run_sync_soon(refresh)
            done.result(_SCRAPE_TIMEOUT)
        except (trio.RunFinishedError, TimeoutError):
            latest = self._latest.items()
            return {name: replace(last, up=False, connections=()) for name, last in latest}
        return self._latest

    def collect(self) -> Iterator[Metric]:
        samples = {name: _samples(reading) for name, reading in self._readings().items()}
        for metric, (text, labels) in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if metric in _GAUGES else CounterMetricFamily
            family = kind(f"messenger_{metric}", text, labels=["messenger", *labels])
            for name, values in samples.items():
                for key, value in values[metric].items():
                    family.add_metric([name, *key], value)
            yield family


def _samples(reading: _Reading) -> dict[str, dict[tuple[str, ...], float]]:
    """The values of each metric, by their labels."""
    rails, fallback = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    rtt: dict[tuple[str, ...], float] = {}
    for connection in reading.connections:
        peer = connection.peer.name
        for rail in connection.rails:
            rails[rail.transport, rail.device or "", rail.netdev or "", rail.state] += 1
        active = [rail for rail in connection.rails if rail.state == "active"]
        rtt[(peer,)] = max([rtt.get((peer,), 0), *(rail.rtt or 0 for rail in active)])
        if active and all(rail.transport == "tcp" for rail in active):
            fallback[peer, active[0].reason.code if active[0].reason else ""] += 1
    return {
        "up": {(): reading.up},
        "connections": {(): len(reading.connections)},
        "channels": {(): sum(each.channels for each in reading.connections)},
        "rails": {**rails},
        "rtt_seconds": {labels: value for labels, value in rtt.items() if value},
        "tcp_fallback": {**fallback},
        "sent_bytes": {**reading.counts.sent},
        "received_bytes": {**reading.counts.received},
    }
