"""The variables by which Kubernetes and Docker tell a container of its neighbours.

A Service or link named `messenger`, or `messenger-rdma`, gives names that begin as ours do. The
forms are those of the kubelet's pkg/kubelet/envvars and Docker's daemon/links. None ends as the
name of a setting does, so they never set one.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

# Values count too: whoever writes MESSENGER_PORT=6800 or MESSENGER_NAME=osd.0 needs a warning.
_URL = r"(tcp|udp|sctp)://.+:\d+"
_IP = r"[\d.]+|[\da-fA-F.]*:[\da-fA-F:.]+"
_LINK_NAME = r"/[^/]+/[^/]+"
_PORT = r"_PORT_\d+_(TCP|UDP|SCTP)"
_FORMS = {
    "_SERVICE_HOST": _IP,
    r"_SERVICE_PORT(_\w+)?": r"\d+",
    "_PORT": _URL,
    f"{_PORT}(_START|_END)?": _URL,
    f"{_PORT}_ADDR": _IP,
    f"{_PORT}_PORT(_START|_END)?": r"\d+",
    f"{_PORT}_PROTO": "tcp|udp|sctp",
    "_NAME": _LINK_NAME,
}


def is_injected(variable: str, environment: Mapping[str, str]) -> bool:
    # Docker also passes on the linked container's own variables, as LINK_ENV_*.
    links = (variable[: found.start()] for found in re.finditer("(?=_ENV_)", variable))
    return any(
        re.fullmatch(f".+{name}", variable) and re.fullmatch(value, environment[variable])
        for name, value in _FORMS.items()
    ) or any(re.fullmatch(_LINK_NAME, environment.get(f"{link}_NAME", "")) for link in links)
