import ssl

import h11
import pytest
import trio
import trio.testing
import trustme

from .support import KIB, MIB, active, connected, noise, simulated


@simulated(latency=1e-9)
async def test_it_passes_trio_s_own_checks(fabric):
    async with connected(fabric, window=16 * KIB) as link:

        async def make():
            ours = await link.ab.open_channel("stream")
            return ours.as_stream(), (await link.ba.accept_channel()).as_stream()

        async def make_clogged():
            ours, theirs = await make()
            for stream in ours, theirs:
                while stream._channel.statistics().credit > 96:
                    await stream.send_all(b"x")
            return ours, theirs

        await trio.testing.check_half_closeable_stream(make, make_clogged)


async def test_it_passes_them_over_sockets_too():
    async with connected() as link:

        async def make():
            ours = await link.ab.open_channel("stream")
            return ours.as_stream(), (await link.ba.accept_channel()).as_stream()

        await trio.testing.check_half_closeable_stream(make, None)


async def next_event(http, stream):
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await stream.receive_some())
    return event


@simulated
async def test_http_over_tls_survives_a_failover(fabric):
    authority, body = trustme.CA(), noise(2 * MIB)
    serving, dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("b.example").configure_cert(serving)
    authority.configure_trust(dialling)

    async def server(stream):
        http = h11.Connection(h11.SERVER)
        assert (await next_event(http, stream)).target == b"/object"
        await next_event(http, stream)
        head = h11.Response(status_code=200, headers=[("Content-Length", str(len(body)))])
        await stream.send_all(http.send(head))
        fabric.host("a").cards[1].blackhole()
        await stream.send_all(http.send(h11.Data(data=body)))

    async with connected(fabric) as link, trio.open_nursery() as nursery:
        await active(link.ab, "rdma", 2)
        nursery.start_soon(server, trio.SSLStream(link.y.as_stream(), serving, server_side=True))
        stream = trio.SSLStream(link.x.as_stream(), dialling, server_hostname="b.example")
        http, received = h11.Connection(h11.CLIENT), bytearray()
        request = h11.Request(method="GET", target="/object", headers=[("Host", "b.example")])
        await stream.send_all(http.send(request) + http.send(h11.EndOfMessage()))
        assert (await next_event(http, stream)).status_code == 200
        while isinstance(event := await next_event(http, stream), h11.Data):
            received += event.data
        assert received == body


@simulated
async def test_a_cut_is_not_the_end_of_the_stream(fabric):
    async with connected(fabric) as link:
        await link.x.send(b"")
        await link.x.send(b"ab")
        await link.x.flush()
        await trio.aclose_forcefully(link.ab)
        stream = link.y.as_stream()
        assert [await stream.receive_some(1), await stream.receive_some(9)] == [b"a", b"b"]
        with pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()


@simulated
async def test_leaving_it_by_an_exception_is_not_the_end_either(fabric):
    async with connected(fabric) as link:
        with pytest.raises(KeyError):
            async with link.x.as_stream() as stream:
                await stream.send_all(b"half")
                raise KeyError
        stream = link.y.as_stream()
        assert await stream.receive_some() == b"half"
        with pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()
