"""Lists of hosts as people keep them. docs/operating.md shows each form."""

from __future__ import annotations

import ipaddress
import os
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import click

from .._config.units import MIB, decode
from .._errors import ConfigError
from .._log import log
from ..fabric.address import Address, parse_address

MAX_HOSTS = 10_000
_MAX_FILE = 4 * MIB
_MAX_RANGES = 8
_FOLDED_WIDTH = 26
_LEAST_PORT = 1024  # a smaller number after a host is more often SSH's port, or MPICH's count

_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060]")  # files that were joined, and pasted text
_WORD = re.compile(
    rf"""(?: \[ [^][\s]* \]                                 # ranges, with their commas
           | \? (?: (?![,;](?:msgr:|\s|$)) [^\s{_QUOTES}] )*  # selectors, with theirs
           | [^\s,;{_QUOTES}] )+""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"""(?<!\S)([\w-]+) ?= ?("[^"]*"|'[^']*'|\S*)""")
_SSH_USER = re.compile(r"^[\w.-]+@")
_SECTION = re.compile(r"\[[\w.-]+(?::(vars|children|hosts))?\]")
_HEADING = re.compile(
    r"(?i)(host|node|server|machine|peer|endpoint|name|fqdn|ip|ipv[46]|addr|address(es)?)"
    r"([ _-]?(name|list|addr|address(es)?|ip))?s?"
)
_RANGES = re.compile(r"(?<=[\w.:-])\[([^][]*)\]")  # after a name, so not an IPv6 address
_SPAN = re.compile(r"([0-9]{1,18})(?:[-:]([0-9]{1,18})(?:[/:]([1-9][0-9]{0,3}))?)?")
_OWN_NAME = re.compile(r"localhost.*|ip6-.*|broadcasthost")
_FILE_NAME = re.compile(r"(?i).*\.(txt|ini|csv|lst|list|ya?ml|json|cfg|conf)")
_YAML_OR_JSON = re.compile(r"""---|[\w-]+:|\{.*|\[\s*(["{].*)?""")
_KEY = re.compile(r"(?i)[0-9a-f]{64,}")  # as `keygen` writes, and too long for a host's name
_SECRET_CURE = "Give each secret's file its own --secret-file."
_LAST_NUMBER = re.compile(r"([\w.-]+?)([0-9]{1,9})([A-Za-z_.-]*(?::[0-9]+)?)")


@dataclass(frozen=True, slots=True)
class Target:
    """A host to check."""

    name: str
    """What the list calls it, or else its address."""
    address: str


def is_file(argument: str) -> bool:
    if os.path.exists(argument):
        return not os.path.isdir(argument)
    return argument == "-" or bool(_FILE_NAME.fullmatch(argument))


def is_one_address(argument: str) -> bool:
    return not (is_file(argument) or _RANGES.search(argument) or len(_words(argument)) > 1)


def read_targets(arguments: Sequence[str], files: Sequence[str], port: int | None) -> list[Target]:
    """Every host once, in the order given. An argument is a file, or hosts. Raises ConfigError."""
    hosts = _HostList(port)
    for argument in arguments:
        if is_file(argument):
            hosts.read_file(argument, may_be_secret=_is_kept_as_secret(argument))
        else:
            hosts.read_argument(argument)
    for path in files:
        hosts.read_file(path)
    return hosts.targets()


def fold(names: Iterable[str]) -> Iterator[str]:
    """With their last numbers as ranges, such as gpu[01-16]. Each is short, and reads back."""
    numbers = defaultdict[tuple[str, str], list[str]](list)
    for name in names:
        if parts := _LAST_NUMBER.fullmatch(name):
            numbers[parts[1], parts[3]].append(parts[2])
        else:
            yield name
    for (before, after), found in numbers.items():
        spans = " ".join(_spans(found))
        width = max(_FOLDED_WIDTH - len(before + after), 12)
        for some in textwrap.wrap(spans, width, break_long_words=False, break_on_hyphens=False):
            yield before + (some if some.isdigit() else f"[{some.replace(' ', ',')}]") + after


def _spans(numbers: list[str]) -> Iterator[str]:
    runs: list[list[str]] = []
    for number in sorted(set(numbers), key=lambda digits: (len(digits), digits)):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return (f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs)


class _HostList:
    def __init__(self, port: int | None) -> None:
        self._port = port
        self._targets: dict[Address, Target] = {}
        self._aliases: set[str] = set()
        self._seen: set[tuple[str, str | None]] = set()
        self._count = 0
        self._has_warned = False

    def targets(self) -> list[Target]:
        # An inventory gives a host's address once, and in other groups only its name.
        targets = [
            target
            for address, target in self._targets.items()
            if target.name != target.address or address.host not in self._aliases
        ]
        uses = Counter(target.name for target in targets)
        return [each if uses[each.name] == 1 else Target(*[each.address] * 2) for each in targets]

    def read_argument(self, argument: str) -> None:
        for word in _words(argument):
            self._add(word)

    def read_file(self, path: str, *, may_be_secret: bool = False) -> None:
        place = "standard input" if path == "-" else path
        lines = _lines(path, place)
        if may_be_secret and sum(bool(text.strip()) for text in lines) == 1:
            # To take it for hosts would print it, and send it to the name server.
            cure = f"{_SECRET_CURE} If it lists hosts, give it with --file."
            raise ConfigError(f"{place} may hold a secret. {cure}")
        section = "hosts" if _is_inventory(lines) else None
        heading, is_empty = None, True
        for number, text in enumerate(lines, 1):
            where, line = f"{place}, line {number}", _uncommented(text, section)
            try:
                if group := _SECTION.fullmatch(line):
                    section = group[1] or "hosts"
                elif not line or line == heading or section not in (None, "hosts"):
                    pass
                elif is_empty and _YAML_OR_JSON.fullmatch(line):
                    cure = "Write one host on each line, or give an inventory in INI form."
                    raise ConfigError(f"it is YAML or JSON. {cure}")
                elif not section and _is_heading(line, is_first=is_empty):
                    heading = line
                    log.warning("%s: %r is taken for a heading, and not a host.", where, line)
                else:
                    for word, alias in _entries(line):
                        self._add(self._without_other_number(word, section, where), alias)
                        is_empty = False
            except ConfigError as error:
                raise ConfigError(f"{where}: {error}") from None
        if is_empty:
            raise ConfigError(f"{place} names no host. Write one on each line, as HOST:PORT.")

    def _without_other_number(self, word: str, section: str | None, where: str) -> str:
        """MPICH writes a count of processes where we have the port, and Ansible SSH's port."""
        found = re.fullmatch(r"((?:[^:[]|\[[^]]*\])+):([0-9]{1,5})", word)
        if not found or (number := int(found[2])) == self._port:
            return word
        meaning = "SSH's port" if section or number == 22 else "a count of processes"
        if self._port and (section or number < _LEAST_PORT):
            if not self._has_warned:
                self._has_warned = True
                text = "%s: the :%d of %r is taken for %s. All such hosts get port %d."
                log.warning(text, where, number, word, meaning, self._port)
            return found[1]
        if number < _LEAST_PORT:
            cure = f"If it is, give --port. If it is the messenger's port, write msgr://{word}"
            raise ConfigError(f"the :{number} of {word!r} may be {meaning}. {cure}")
        return word

    def _add(self, word: str, alias: str | None = None) -> None:
        if (word, alias) in self._seen:  # a batch system lists a host once for each core
            return
        self._seen.add((word, alias))
        if _KEY.fullmatch(word):
            raise ConfigError(f"a secret stands in place of a host. {_SECRET_CURE}")
        if len(_RANGES.findall(word)) > _MAX_RANGES:
            raise ConfigError(f"{word!r:.80} has over {_MAX_RANGES} ranges. Write it in parts.")
        hosts = list(islice(_expand(word), MAX_HOSTS + 1 - self._count))
        self._count += len(hosts)
        if self._count > MAX_HOSTS:
            cure = "Correct any range that is too long, or check them in parts."
            raise ConfigError(f"{word!r} makes over {MAX_HOSTS:,} hosts. {cure}")
        for host in hosts:
            text = self._with_port(host)
            address = parse_address(text)
            key = Address(address.host.lower(), address.port, address.selectors)
            self._targets.setdefault(key, Target(alias or text, text))
        if alias:
            self._aliases.add(alias.lower())

    def _with_port(self, host: str) -> str:
        text, mark, query = host.partition("?")
        if _is_ip(text) and ":" in text and self._port:
            text = f"[{text}]"
        is_bare = re.fullmatch(r"(msgr://)?(\w[\w.-]*|\[[^]]+\])/?", text)
        if not is_bare and ":" in text:
            return host
        if not is_bare or text.isdigit():
            cure = "Write HOST:PORT, or the host alone and give --port."
            raise ConfigError(f"{host!r} is not a host{' or a file' * ('/' in text)}. {cure}")
        if not self._port:
            raise ConfigError(f"{host!r} has no port. Write {text}:PORT, or give --port.")
        return f"{text.removesuffix('/')}:{self._port}{mark}{query}"


def _words(argument: str) -> list[str]:
    """An address stays whole, though its selectors have spaces."""
    words = _WORD.findall(argument)
    return [argument] if not words or ("?" in words[0] and argument.count("?") == 1) else words


def _is_kept_as_secret(path: str) -> bool:
    is_private = os.path.isfile(path) and not os.stat(path).st_mode & 0o077
    return path.endswith((".key", ".secret")) or (is_private and not _FILE_NAME.fullmatch(path))


def _lines(path: str, place: str) -> list[str]:
    if path == "-" and sys.stdin is None:
        raise ConfigError("standard input is closed. Pipe the hosts in, or name their file.")
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
        if len(data) > _MAX_FILE:
            raise ConfigError(f"{place} is over 4 MiB, so it is no list of hosts. Check the path.")
        text = decode(data)
        if "\0" in text:
            raise UnicodeError
    except OSError as error:
        raise ConfigError(f"cannot read {place}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{place} is not UTF-8 text. Save it as UTF-8.") from None
    return _INVISIBLE.sub("", text).split("\n")


def _uncommented(line: str, section: str | None) -> str:
    """A semicolon parts a spreadsheet's cells, but begins an inventory's comment."""
    comment = r"#|(?:^|\s);" if section else r"#|^\s*;(?!\S+$)|^sep=.$"
    return re.split(comment, line, maxsplit=1)[0].strip()


def _is_inventory(lines: list[str]) -> bool:
    return any(_SECTION.fullmatch(_uncommented(line, "hosts")) for line in lines if "[" in line)


def _is_heading(line: str, *, is_first: bool) -> bool:
    cells = [text for cell in re.split("[,;\t]", line) if (text := cell.strip(f" {_QUOTES}"))]
    if not any(map(_HEADING.fullmatch, cells)):
        return False
    if len(cells) > 1:
        cure = "Keep only the column of hosts, as with `cut -d, -f1`."
        raise ConfigError(f"it heads a table of {len(cells)} columns. {cure}")
    if not is_first:
        cure = "If it is a heading, put # before the lines above it. If a host, add its :PORT."
        raise ConfigError(f"{cells[0]!r} may be a heading, or a host. {cure}")
    return True


def _entries(line: str) -> list[tuple[str, str | None]]:
    """The hosts on a line, each with any other name that it gives them."""
    variables = {name: value.strip(_QUOTES) for name, value in _VARIABLE.findall(line)}
    hosts = [_SSH_USER.sub("", word) for word in _WORD.findall(_VARIABLE.sub("", line))]
    if variables and len(hosts) != 1:
        cure = "Write one host and then its settings, as in `node1 slots=8`."
        raise ConfigError(f"it has settings, and {len(hosts)} hosts. {cure}")
    if address := variables.get("ansible_host") or variables.get("ansible_ssh_host"):
        return [(address, hosts[0])]
    names = [host for host in hosts if re.fullmatch(r"[^\W\d][\w.-]*", host)]
    if names and (ip := next(filter(_is_ip, hosts), None)):
        if line.split() != [ip, *names]:  # which is how /etc/hosts has it
            cure = "Write each host once, on a line of its own."
            raise ConfigError(f"{names[0]!r} may be a name of {ip}, or another host. {cure}")
        is_own = _OWN_NAME.fullmatch(names[0]) or ip == "127.0.1.1"
        return [] if is_own else [(ip, names[0])]
    return [(host, None) for host in hosts]


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _expand(word: str) -> Iterator[str]:
    """The hosts that a word stands for, one at a time, since there may be too many."""
    if not (ranges := _RANGES.search(word)):
        yield word
        return
    for text in ranges[1].split(","):
        span = _SPAN.fullmatch(text)
        if not span or int(span[1]) > int(span[2] or span[1]):
            cure = "Write numbers that rise, as in gpu[01-16,20]."
            raise ConfigError(f"{word!r} has a bad range, {text!r}. {cure}")
        if span[2] and span[2].startswith("0") and len(span[2]) != len(span[1]):
            cure = "Give both of its ends the same padding, as in gpu[001-016]."
            raise ConfigError(f"{word!r} has a bad range, {text!r}. {cure}")
        for number in range(int(span[1]), int(span[2] or span[1]) + 1, int(span[3] or 1)):
            digits = str(number).zfill(len(span[1]))
            yield from _expand(word[: ranges.start()] + digits + word[ranges.end() :])
