"""Whether a peer that has authenticated may have a connection."""

from __future__ import annotations

import inspect

from .._log import log
from .._runtime.runtime import Runtime
from .._statistics import Peer
from ..protocols import features
from ..protocols.errors import Reason
from .handshake import LinkHandshake

_DOWNGRADE = Reason(
    "downgrade",
    "both ends have certificates, and yet the handshake came to use the secret",
    "Try again, if the listener has just restarted. Otherwise someone on the path interferes.",
)


def peer_of(handshake: LinkHandshake) -> Peer:
    hello = handshake.peer
    return Peer(hello.name, hello.incarnation, verified=handshake.state.chains is not None)


def check_not_downgraded(runtime: Runtime, handshake: LinkHandshake) -> None:
    """Raise `Refused` if a secret has stood in for certificates that both ends have."""
    both = runtime.hello.features & handshake.peer.features & features.CERTIFICATE
    if both and not handshake.state.chains:
        raise handshake.state.refuse(_DOWNGRADE)


async def check_admitted(runtime: Runtime, handshake: LinkHandshake) -> None:
    """Raise `Refused` unless the program's `admit` takes the peer."""
    if runtime.admit is None:
        return
    peer = peer_of(handshake)
    try:
        verdict = runtime.admit(peer)
        if await verdict if inspect.isawaitable(verdict) else verdict:
            return
    except Exception as error:  # its text is the program's own business, so the peer is not told
        if runtime.observer:
            runtime.observer.on_handler_error(f"fails to admit {peer.name}:", error)
        level = runtime.repeats.level(("admit", peer.name))
        log.log(level, "%s: admit raised for %r", runtime.name, peer.name, exc_info=True)
    proof = "" if peer.verified else ", whose name no certificate proves"
    detail = f"{runtime.name} does not admit {peer.name!r}{proof}"
    remedy = "See the admit= function of that program, which must return true."
    raise handshake.state.refuse(Reason("not_admitted", detail, remedy))
