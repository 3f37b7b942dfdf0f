"""Dials the user's address, for a connection's first rail."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from .._errors import ConfigError
from .._runtime.runtime import Runtime
from .._statistics import Peer
from ..fabric.address import Address, is_loopback
from ..protocols.errors import Reason
from ..protocols.handshake import Refused
from ..protocols.offer import Offer
from ..protocols.requests import FIRST_RAIL, ConnectAnswer, ConnectRequest
from ..transports.link import LinkError, StreamLink
from .admission import check_admitted, check_not_downgraded, peer_of
from .agreement import Agreement, Dialled
from .choices import Choices
from .handshake import LinkHandshake

T = TypeVar("T")
_WAITS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


def need_secret(doing: str) -> ConfigError:
    return ConfigError(
        f"{doing} goes beyond loopback, so it needs a secret or certificates. Give every host the "
        "same secret= (`messenger keygen FILE` makes one), or give each its certificate_file=, "
        "key_file= and ca_file= (`messenger cert` makes them), or on a network that you trust say "
        "insecure=True."
    )


async def dial(runtime: Runtime, address: Address, host: str | None = None) -> StreamLink:
    """Dial the user's address, or this one of its hosts. A name may resolve anew at any time."""
    link = await runtime.platform.dialled.dial(host or address.host, address.port)
    try:
        if not (runtime.settings.may_leave_loopback or is_loopback(link.remote[0])):
            raise LinkError(Reason("secret_missing", str(need_secret(f"dialling {address}"))))
    except BaseException:
        link.close()
        raise
    return link


async def request_connection(
    runtime: Runtime, address: Address, name: str | None
) -> tuple[Agreement, LinkHandshake]:
    """Dial, authenticate and swap offers. Raises ConfigError, LinkError or ProtocolError."""
    return await _with_handshake(runtime, address, partial(_request, runtime, address, name))


async def identify(runtime: Runtime, address: Address) -> Peer:
    """Who answers at an address. It makes no connection, and raises as `request_connection`."""

    async def leave(handshake: LinkHandshake, keys: list[bytes]) -> Peer:
        handshake.link.close()
        return peer_of(handshake)

    return await _with_handshake(runtime, address, leave)


async def _with_handshake(
    runtime: Runtime,
    address: Address,
    finish: Callable[[LinkHandshake, list[bytes]], Awaitable[T]],
) -> T:
    if not runtime.settings.may_leave_loopback and not all(
        map(is_loopback, await runtime.platform.resolve(address.host))
    ):
        raise need_secret(f"dialling {address}")
    choices, waits = Choices.for_connection(runtime.credentials), list(_WAITS)
    while True:
        link = await dial(runtime, address)
        try:
            handshake = LinkHandshake(runtime, link, choices.keys, tls=choices.is_certificate)
            await handshake.begin()  # first, since a crowded listener drops a link that is silent
            if handshake.state.refusal:
                raise handshake.state.refusal
            with handshake.sending_refusals():
                check_not_downgraded(runtime, handshake)
                return await finish(handshake, choices.keys)
        except BaseException as error:
            link.close()
            code = error.reason.code if isinstance(error, Refused) else None
            if code == "handshake_timeout" and waits:  # it made way for others, in a crowd
                await trio.sleep(waits.pop(0) * runtime.chance())
            elif not choices.move_on(error):
                raise


async def _request(
    runtime: Runtime,
    address: Address,
    name: str | None,
    handshake: LinkHandshake,
    keys: list[bytes],
) -> tuple[Agreement, LinkHandshake]:
    link = handshake.link
    assert isinstance(link, StreamLink)
    if name is not None and handshake.peer.name != name:
        detail = f"{address} is {handshake.peer.name!r}, not {name!r}"
        raise Refused(Reason("wrong_peer", detail, "Check the address, or the name."))
    await check_admitted(runtime, handshake)
    if loopback := is_loopback(link.remote[0]):
        ours = await runtime.monitor.loopback_offer()
    else:
        await runtime.monitor.start()
        ours = runtime.monitor.offer(narrow=address.selectors)
    request = ConnectRequest(FIRST_RAIL, _as_visitor(ours) if runtime.hello.visitor else ours)
    answer = ConnectAnswer.from_wire(await handshake.request(request.to_wire()))
    await trio.lowlevel.checkpoint_if_cancelled()  # the messenger may have closed
    terms = runtime.hello.agree(handshake.peer)
    contact = handshake.contact()
    assert contact
    side = Dialled(address, keys, contact, answer.ports, handshake.rtt)
    offers, proof = (ours, answer.offer), (handshake.state.link_keys, handshake.state.chains)
    return Agreement(terms, answer.ticket, offers, loopback, side, *proof), handshake


def _as_visitor(offer: Offer) -> Offer:
    """One that has no RDMA says that it wants none, or release 1 would warn of the fallback."""
    return replace(offer, reason=offer.reason and Reason("rdma_off", offer.reason.detail))
