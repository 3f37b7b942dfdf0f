"""Where to listen or dial: `host:port`, `[v6]:port` or `msgr://host:port?vlan=100`."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import unquote

from .._errors import ConfigError
from ..protocols.ip import parse_ip
from .selectors import Selector, parse_rails


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    selectors: tuple[Selector, ...] = ()

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def url(self) -> str:
        """As `str`, but with any selectors."""
        return (
            f"msgr://{self}?{';'.join(map(str, self.selectors))}" if self.selectors else str(self)
        )


def parse_address(text: str, *, listening: bool = False) -> Address:
    """Parse an address. A listener may give port 0, and `*` or nothing for every IPv4 address."""
    if not isinstance(text, str):
        raise ConfigError(f"an address is text, such as '192.0.2.1:6800', not {text!r}")
    try:
        return _parse(text.strip().strip("\"'"), listening)
    except ValueError as error:
        raise ConfigError(f"bad address {text!r}: {error}") from None


def is_loopback(ip: str) -> bool:
    """Whether `ip` is a loopback address. A name is not resolved, so it is not one."""
    try:
        return parse_ip(ip).is_loopback
    except ValueError:
        return False


def _parse(text: str, listening: bool) -> Address:
    text, _, query = text.partition("?")
    scheme, marker, rest = text.partition("://")
    if marker:
        if scheme.lower() != "msgr":
            raise ValueError(f"the only scheme is msgr://. Did you mean 'msgr://{rest}'?")
        text = rest.removesuffix("/").replace("%25", "%")
    if "/" in text:
        raise ValueError("it takes no path or prefix. Rails follow a '?', as in ?vlan=100")
    host, port = _split(text)
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"the port must be a number from 1 to 65535, not {port!r}")
    if int(port) == 0 and not listening:
        raise ValueError("port 0 cannot be dialled. The listener's `address` has its real port")
    if host in ("", "*"):
        if not listening:
            raise ValueError(f"it has no host. Write HOST:{port}")
        host = "0.0.0.0"
    return Address(_host(host), int(port), parse_rails([unquote(query)]) if query else ())


def _split(text: str) -> tuple[str, str]:
    if bracketed := re.fullmatch(r"\[([^\]]+)\](?::(.*))?", text):
        if bracketed[2] is None:
            raise ValueError(f"it has no port. Write {text}:PORT")
        return bracketed[1], bracketed[2]
    host, colon, port = text.rpartition(":")
    if not colon:
        example = f"HOST:{text}" if text.isdigit() else f"{text or 'HOST'}:PORT"
        raise ValueError(f"it needs a host and a port. Write {example}")
    if ":" in host:
        raise ValueError("write host:port, with an IPv6 address in brackets: [2001:db8::1]:6800")
    return host, port


def _host(host: str) -> str:
    if ":" in host or re.fullmatch("[0-9.]+", host):
        try:
            ip = str(ipaddress.ip_address(host))
        except ValueError:
            raise ValueError(f"{host!r} is not an IP address") from None
        if host.isprintable():
            return ip
    elif len(host) <= 254 and re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", host):
        return host
    raise ValueError(f"{host!r} is not a host name or IP address")
