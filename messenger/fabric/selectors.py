"""Rail selectors: `key=value,...`, in the forms that people type and that other tools print."""

from __future__ import annotations

import difflib
import ipaddress
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from .._errors import ConfigError
from ..protocols.endpoint import MTUS
from ..protocols.ip import canonical, parse_ip, parse_subnet

UNTAGGED = 0


@dataclass(frozen=True, slots=True)
class Selector:
    """What a rail must match, and its settings. None leaves a key open."""

    name: str | None = None
    """A bare word. Only the host can say whether it is a device or a netdev."""
    device: str | None = None
    port: int | None = None
    netdev: str | None = None
    vlan: int | None = None
    """An id, or `UNTAGGED` for `vlan=none`."""
    subnet: str | None = None
    gid: str | None = None
    gid_index: int | None = None
    roce: int | None = None
    family: int | None = None
    pkey: int | None = None
    transport: str | None = None
    mtu: int | None = None
    dscp: int | None = None
    traffic_class: int | None = None
    sl: int | None = None
    excludes: bool = False
    """It began with `^`, so what it matches is taken from every other selector. It has one term."""
    is_prefix: bool = False
    """An exclusion's name stands for all that begin with it, as in NCCL."""

    def names(self, name: str) -> bool:
        """Whether its name, device or netdev is this one."""
        own = self.name or self.device or self.netdev
        return own is not None and (name.startswith(own) if self.is_prefix else name == own)

    @property
    def needs_rdma(self) -> bool:
        """Whether it names something that only RDMA has."""
        if self.transport is not None:
            return self.transport != "tcp"
        keys = self.device, self.port, self.gid, self.gid_index, self.roce, self.pkey
        return any(value is not None for value in keys)

    @property
    def names_row(self) -> bool:
        """Whether it asks for a row so plainly that even a link-local one will do."""
        if self.gid is not None or self.gid_index is not None:
            return True
        return self.subnet is not None and parse_subnet(self.subnet).is_link_local

    @property
    def tos(self) -> int | None:
        if self.traffic_class is None and self.dscp is not None:
            return self.dscp << 2
        return self.traffic_class

    def __str__(self) -> str:
        if self.excludes:
            return f"^{self._excluded()}"
        terms = []
        for field in fields(self):
            match field.name, getattr(self, field.name):
                case (_, None) | ("excludes" | "is_prefix", _):
                    pass
                case "name", name:
                    terms.append(name)
                case "vlan", 0:
                    terms.append("vlan=none")
                case "pkey", pkey:
                    terms.append(f"pkey={pkey:#06x}")
                case key, value:
                    terms.append(f"{key}={value}")
        return ",".join(terms)

    def _excluded(self) -> str:
        if self.name or (self.device and self.port):
            name = self.name or f"{self.device}:{self.port}"
            return name if self.is_prefix else f"={name}"
        if self.gid and self.netdev:
            return f"gid={self.gid}%{self.netdev}"
        return str(replace(self, excludes=False))


def parse_rails(texts: Iterable[str]) -> tuple[Selector, ...]:
    """Parse each text. One may hold several rails: `mlx5_0:1,mlx5_1:1` or `vlan=1; vlan=2`."""
    if isinstance(texts, str):
        texts = [texts]
    selectors: list[Selector] = []
    for text in texts:
        if not isinstance(text, str):
            raise ConfigError(f"a rail selector is text, such as 'vlan=100', not {text!r}")
        try:
            found = [selector for part in re.split(r"[;\n]", text) for selector in _parse(part)]
            if not found:
                raise ValueError("it is empty. Leave it out to have the rails chosen for you")
        except ValueError as error:
            raise ConfigError(f"bad rail selector {text!r}: {error}") from None
        selectors += found
    return tuple(selectors)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


_REWRITES = [
    (r"[\"'`\u2018\u2019\u201c\u201d\ufeff\u200b]", ""),
    (r"\bGID\s*(\[\s*\d+\s*\])?\s*:\s*", "gid="),  # as ibv_devinfo and perftest print it
    (r"\s*=\s*", "="),
    (r"\^\s+", "^"),
    (r"=(IB/)?RoCE\s+v", "=v"),
    (r"(^|[,\s^])(IB/)?RoCE\s*v(\d)\b", r"\1roce=\3"),
    (r"\bgid\s+index=", "gid_index="),
    (r"\btraffic\s+class=", "traffic_class="),
    (r"^=\^", "^="),
    (r"^\s*=", ""),  # NCCL's mark for exact names, which those that select always are
]


def _parse(text: str) -> list[Selector]:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    shared: dict[str, Any] = {}
    bare, exclusions = [], []
    mark = ""  # NCCL writes it once, for the whole list that follows
    for typed in filter(None, re.split(r"[,&\s]+", text)):
        term = re.sub(r"^\^=?", "", typed)
        mark = typed.removesuffix(term) or mark
        key, equals, value = term.partition("=")
        if term != typed or (mark and not equals):
            exclusions.append(_exclusion(term, exact=mark == "^="))
        elif equals:
            shared = _merge(shared, _keyed(key, value))
        else:
            bare.append(_bare(term))
    if not (shared or bare):
        return exclusions
    # Each bare term is a rail, as in NCCL_IB_HCA and UCX_NET_DEVICES. The keys apply to them all.
    return [_checked(Selector(**_merge(shared, own))) for own in bare or [{}]] + exclusions


def _exclusion(term: str, *, exact: bool) -> Selector:
    if not term:
        raise ValueError("^ needs something to exclude, as in ^mlx5_2 or ^vlan=100")
    key, equals, value = term.partition("=")
    keys = _keyed(key, value) if equals else _bare(term)
    if not keys.keys().isdisjoint(("mtu", "dscp", "traffic_class", "sl")):
        raise ValueError(f"{term} is a setting, which cannot be excluded. Drop its ^")
    is_prefix = not (exact or equals) and ("name" in keys or "device" in keys)
    return Selector(**keys, excludes=True, is_prefix=is_prefix)


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    for key in first.keys() & second.keys():
        if first[key] != second[key]:
            one, other = (Selector(**{key: terms[key]}) for terms in (first, second))
            raise ValueError(
                f"{key} is given twice. For two rails give two selectors: '{one}' and '{other}'"
            )
    return first | second


def _checked(selector: Selector) -> Selector:
    if selector.dscp is not None and selector.dscp != (selector.tos or 0) >> 2:
        raise ValueError("dscp and traffic_class disagree. Give one: traffic_class is dscp times 4")
    if selector.transport == "tcp":
        for key in "gid_index", "roce", "pkey":
            if getattr(selector, key) is not None:
                raise ValueError(f"{key} has no meaning with transport=tcp. Drop one of them")
    return selector


def _keyed(typed: str, value: str) -> dict[str, Any]:
    key = typed.lower().replace("-", "_")
    if key.strip("!") in _KEYS and "!" in key:
        raise ValueError(f"to exclude, write ^{key.strip('!')}={value}")
    if key not in _KEYS:
        hint = suggest(_OTHER_NAMES.get(key, key), _KEYS)
        raise ValueError(f"unknown key {typed!r}.{hint} The keys are {', '.join(_KEYS)}")
    if not value:
        raise ValueError(f"{key} has no value")
    if key == "device":
        return _device(value)
    if key == "gid":
        return _scoped_gid(value)
    return {key: _KEYS[key](value)}


def _bare(term: str) -> dict[str, Any]:
    if term.startswith("!"):
        raise ValueError(f"to exclude, write ^{term[1:]}")
    if term.isdigit():
        raise ValueError(
            f"{term} needs a key, as in vlan={term} or gid_index={term}. "
            "Each rail takes a selector of its own"
        )
    if term.lower() in ("tcp", "rdma"):
        return {"transport": term.lower()}
    if term.lower() in _KEYS:
        raise ValueError(f"{term} has no value. Write {term.lower()}=VALUE")
    head = term.partition("/")[0]
    if head.count(":") > 1 or re.fullmatch(r"[\d.]+|(0x)?[0-9a-fA-F]{32}", head):
        return {"subnet": _subnet(term)} if "/" in term else _scoped_gid(term)
    if "@" not in term and (":" in term or "/" in term):
        key, _, value = term.partition(":")
        if key.lower() in _KEYS:
            raise ValueError(f"write {key.lower()}={value}")
        return _device(term)
    return {"name": _netdev(term)}


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", text):
        hint = " Names are exact: there are no wildcards" if "*" in text else ""
        raise ValueError(f"{text!r} is not the name of a device or netdev.{hint}")
    return text


def _netdev(text: str) -> str:
    return _name(text.rstrip(":").partition("@")[0])  # `ip link` prints eth0.100@eth0:


def _device(text: str) -> dict[str, Any]:
    name, *port = re.split("[:/]", text, maxsplit=1)
    return {"device": _name(name)} | ({"port": _KEYS["port"](port[0])} if port else {})


def _number(key: str, low: int, high: int, note: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,9}|0[xX][0-9a-fA-F]{1,8}", text):
            value = int(text, 16 if "x" in text.lower() else 10)
            if low <= value <= high:
                return value
        raise ValueError(f"{key} must be from {low} to {high}{note}, not {text!r}")

    return parse


def _one_of(key: str, values: dict[str, Any], prefix: str = "") -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        word = re.sub(f"^({prefix})", "", text.lower())
        if word not in values:
            raise ValueError(f"{key} must be {' or '.join(values)}, not {text!r}")
        return values[word]

    return parse


def _vlan(text: str) -> int:
    if text.lower() in ("none", "untagged"):
        return UNTAGGED
    return _number("vlan", 1, 4094, ", or none")(text)


def _family(text: str) -> int:
    word = text.lower().removeprefix("af_")
    parse = _one_of("family", {"4": 4, "6": 6}, prefix="ipv|ip|v|inet")
    return 4 if word == "inet" else int(parse(word))


def _pkey(text: str) -> int:
    if re.fullmatch("[0-9a-fA-F]{4}", text) and not text.isdigit():
        text = "0x" + text
    pkey = _number("pkey", 1, 0xFFFF, " (in hex, 0x0001 to 0xffff)")(text)
    if pkey == 0x8000:
        raise ValueError("pkey 0x8000 names no partition. The default one is 0xffff")
    return pkey


def _mtu(text: str) -> int:
    mtu = _number("mtu", 256, 65536)(text)
    if mtu not in MTUS:
        fits = max(size for size in MTUS if size <= mtu)
        raise ValueError(
            f"mtu is the RDMA path MTU, one of {', '.join(map(str, MTUS))}, not {mtu}. "
            f"Did you mean mtu={fits}?"
        )
    return mtu


def _dscp(text: str) -> int:
    word = text.lower()
    if word == "ef":
        return 46
    if re.fullmatch("cs[0-7]|af[1-4][1-3]", word):
        return int(word[2]) * 8 + int(word[3:] or 0) * 2
    return _number("dscp", 0, 63, " (the whole TOS byte is traffic_class)")(text)


def _subnet(text: str) -> str:
    address, slash, prefix = text.replace("[", "").replace("]", "").partition("/")
    try:
        if slash and "%" not in address:
            subnet = parse_subnet(f"{address}/{prefix}")
            first = parse_ip(str(subnet.network_address))
            if first.version != subnet.version:  # mapped IPv4
                return f"{first}/{subnet.prefixlen - 96}"
            return str(subnet)
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a subnet such as 192.0.2.0/24 or 2001:db8::/64")


def _scoped_gid(text: str) -> dict[str, Any]:
    gid, _, zone = text.strip("[]").partition("%")
    return {"gid": _gid(gid)} | ({"netdev": _name(zone)} if zone else {})


def _gid(text: str) -> str:
    groups = text.split(":")
    try:
        if len(groups) == 16:
            # perftest prints the bytes in decimal, others in hex. Three digits settle it. Failing
            # that, 32 to 44 can begin a real address only in decimal (2000:: to 2c00::).
            decimal = all(map(str.isdigit, groups)) and (
                max(map(len, groups)) > 2 or 32 <= int(groups[0]) <= 44
            )
            raw = bytes(int(group, 10 if decimal else 16) for group in groups)
            return canonical(str(ipaddress.IPv6Address(raw)))
        if re.fullmatch("(0x)?[0-9a-fA-F]{32}", text):
            return canonical(str(ipaddress.IPv6Address(int(text, 16))))
        return canonical(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not a GID or address such as ::ffff:198.51.100.1 or fe80::1. "
            "`messenger gids` lists this host's"
        ) from None


_KEYS: dict[str, Callable[[str], Any]] = {
    "device": _name,
    "port": _number("port", 1, 255, " (ports count from 1)"),
    "netdev": _netdev,
    "vlan": _vlan,
    "subnet": _subnet,
    "gid": _gid,
    "gid_index": _number("gid_index", 0, 255),
    "roce": _one_of("roce", {"1": 1, "2": 2}, prefix="(roce_?)?v?"),
    "family": _family,
    "pkey": _pkey,
    "transport": _one_of("transport", {w: w for w in ("rdma", "tcp", "roce", "ib", "iwarp")}),
    "mtu": _mtu,
    "dscp": _dscp,
    "traffic_class": _number("traffic_class", 0, 255),
    "sl": _number("sl", 0, 15),
}

# What other tools call our keys, where spelling alone would not suggest them.
_OTHER_NAMES = {
    other: key
    for key, others in {
        "device": "dev hca ib_dev nccl_ib_hca ucx_net_devices",
        "port": "ib_port port_num",
        "netdev": "if iface ifname interface nic ndev nccl_socket_ifname",
        "vlan": "vid tag",
        "subnet": "cidr net network",
        "gid": "addr address ip",
        "gid_index": "index idx gid_idx x nccl_ib_gid_index ucx_ib_gid_index",
        "roce": "version ver gid_type roce_version",
        "traffic_class": "tc tclass tos nccl_ib_tc",
        "sl": "service_level nccl_ib_sl",
    }.items()
    for other in others.split()
}
