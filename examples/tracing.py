"""One OpenTelemetry trace across two hops: a client calls `front`, which calls `back`.

python examples/tracing.py    # it needs opentelemetry-sdk
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio
from opentelemetry import propagate
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanContext, SpanKind

from messenger import open_messenger, rpc

exporter = InMemorySpanExporter()
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
tracer = provider.get_tracer(__name__)


@asynccontextmanager
async def client_span(request: rpc.Request) -> AsyncIterator[None]:
    with tracer.start_as_current_span(f"call {request.method}", kind=SpanKind.CLIENT):
        propagate.inject(request.metadata)
        yield


@asynccontextmanager
async def server_span(call: rpc.Call) -> AsyncIterator[None]:
    caller = propagate.extract(call.metadata)
    with tracer.start_as_current_span(f"serve {call.method}", caller, SpanKind.SERVER):
        yield


def back_service() -> rpc.Service:
    service = rpc.Service(around=server_span)

    @service.method
    async def price(fruit: str) -> int:
        return len(fruit)

    return service


def front_service(back: rpc.Client) -> rpc.Service:
    service = rpc.Service(around=server_span)

    @service.method
    async def total(basket: list[str]) -> int:
        # The current span is a context variable, so these calls become its children.
        return sum([await back.call("price", fruit) for fruit in basket])

    return service


@asynccontextmanager
async def serve_and_connect(name: str, service: rpc.Service) -> AsyncIterator[rpc.Client]:
    """Both ends of one hop. They share only a connection, as two processes would."""
    async with (
        open_messenger(name, listen="127.0.0.1:0", rdma="off") as server,
        open_messenger(f"caller of {name}", rdma="off") as caller,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(rpc.serve, server, service)
        assert server.address
        async with rpc.connect(caller, server.address, around=client_span) as client:
            yield client
        nursery.cancel_scope.cancel()


def print_tree(spans: Sequence[ReadableSpan], parent: SpanContext | None, depth: int = 0) -> None:
    for span in spans:
        if (span.parent and span.parent.span_id) == (parent and parent.span_id):
            print(f"{'  ' * depth + span.name:24}trace {span.context.trace_id:032x}")
            print_tree(spans, span.context, depth + 1)


async def main() -> None:
    async with (
        serve_and_connect("back", back_service()) as back,
        serve_and_connect("front", front_service(back)) as front,
    ):
        with tracer.start_as_current_span("checkout"):
            await front.call("total", ["pear", "apple"])
    print_tree(exporter.get_finished_spans(), None)


if __name__ == "__main__":
    trio.run(main)
