"""The forms of lists, sets, tuples and dicts."""

from __future__ import annotations

from collections import OrderedDict, abc, deque
from itertools import repeat
from typing import Any, get_args, get_origin

from .form import BUFFERS, Build, Form, Mismatch, at_key, cause_of, within

# What each arrives as.
SEQUENCES: dict[Any, type] = {
    **{each: each for each in (list, tuple, set, frozenset, deque)},
    **dict.fromkeys([abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence], list),
    **dict.fromkeys([abc.Set, abc.MutableSet], set),
}
MAPPINGS: dict[Any, type] = {
    OrderedDict: OrderedDict,
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
}
_NOT_SEQUENCES = (str, abc.Mapping, *BUFFERS)


def dump_each(forms: abc.Iterable[Form], values: abc.Iterable[Any]) -> tuple[Any, ...]:
    """To a tuple, since it may be a key."""
    wire: list[Any] = []
    for form, value in zip(forms, values, strict=False):
        try:
            wire.append(value if type(value) is form.exact else form.dump(value))
        except Exception as error:
            raise within(f"[{len(wire)}]", error) from cause_of(error)
    return tuple(wire)


def load_each(forms: abc.Iterable[Form], wires: abc.Iterable[Any]) -> list[Any]:
    values: list[Any] = []
    for form, wire in zip(forms, wires, strict=False):
        try:
            values.append(wire if type(wire) is form.exact else form.load(wire))
        except Exception as error:
            raise within(f"[{len(values)}]", error) from cause_of(error)
    return values


class SequenceForm(Form):
    """Any number of items of one type."""

    def __init__(self, hint: Any) -> None:
        origin = get_origin(hint) or hint
        self._make = SEQUENCES[origin]
        super().__init__(hint, (self._make, origin), (list,))
        self.other_kinds = (tuple,)
        self.is_native = origin not in (deque, abc.Iterable)

    def link(self, build: Build) -> None:
        self.parts = [build((*get_args(self.hint), Any)[0])]

    def dump(self, value: Any) -> Any:
        item = self.parts[0]
        if type(value) is list or type(value) is tuple:
            if item.hint is Any or set(map(type, value)) <= {item.exact}:
                return value
        elif isinstance(value, _NOT_SEQUENCES) or not isinstance(value, abc.Iterable):
            return super().dump(value)
        return dump_each(repeat(item), value)

    def load(self, wire: Any) -> Any:
        if self.is_whole:
            return super().load(wire)
        if type(wire) is not list and type(wire) is not tuple:
            raise self.unexpected(wire)
        return self._make(load_each(repeat(self.parts[0]), wire))

    def holds(self, value: Any) -> bool:
        if isinstance(value, _NOT_SEQUENCES) or not isinstance(value, self.classes):
            return False
        # To look into an iterator would use it up.
        return not isinstance(value, abc.Collection) or all(map(self.parts[0].holds, value))


class TupleForm(Form):
    """So many items, each of its own type."""

    def __init__(self, hint: Any) -> None:
        super().__init__(hint, (tuple,), (list,))
        self.other_kinds = (tuple,)

    def link(self, build: Build) -> None:
        self.parts = [build(each) for each in get_args(self.hint)]

    def dump(self, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return super().dump(value)
        self._check_length(value)
        return dump_each(self.parts, value)

    def load(self, wire: Any) -> Any:
        if type(wire) is not list and type(wire) is not tuple:
            raise self.unexpected(wire)
        self._check_length(wire)
        return tuple(load_each(self.parts, wire))

    def _check_length(self, items: abc.Sized) -> None:
        if len(items) != len(self.parts):
            raise Mismatch(f"expected `{self.name}`, got {len(items)} items")

    def holds(self, value: Any) -> bool:
        if not isinstance(value, tuple) or len(value) != len(self.parts):
            return False
        return all(form.holds(item) for form, item in zip(self.parts, value, strict=True))


class DictForm(Form):
    """A map, or a list of pairs if a key is itself a map, which msgpack's readers refuse."""

    def __init__(self, hint: Any) -> None:
        origin = get_origin(hint) or hint
        self._make = MAPPINGS[origin]
        super().__init__(hint, (self._make, origin), (dict,))
        self.other_kinds = (list,)
        self._as_pairs = False

    def link(self, build: Build) -> None:
        self.parts = [build(each) for each in get_args(self.hint) or (Any, Any)]
        key, _ = self.parts
        self.is_native = self._make is dict and key.kinds in ((str,), ())
        if any(dict in form.kinds for form in key.reachable()):
            self._as_pairs, self.kinds, self.other_kinds = True, (list,), (dict,)

    def dump(self, value: Any) -> Any:
        if not isinstance(value, abc.Mapping):
            return super().dump(value)
        keys, items = self.parts
        pairs = []
        for key, item in value.items():
            try:
                packed = key if type(key) is keys.exact else keys.dump(key)
                pairs.append((packed, item if type(item) is items.exact else items.dump(item)))
            except Exception as error:
                raise within(at_key(key), error) from cause_of(error)
        return pairs if self._as_pairs else dict(pairs)

    def load(self, wire: Any) -> Any:
        if self.is_whole:
            return super().load(wire)
        keys, items = self.parts
        if type(wire) is dict:
            wire = wire.items()
        elif keys.kinds == (str,) or type(wire) is not list or not all(map(_is_pair, wire)):
            raise self.unexpected(wire)
        value = self._make()
        for key, item in wire:
            try:
                loaded = key if type(key) is keys.exact else keys.load(key)
                value[loaded] = item if type(item) is items.exact else items.load(item)
            except Exception as error:
                raise within(at_key(key), error) from cause_of(error)
        return value

    def holds(self, value: Any) -> bool:
        keys, items = self.parts
        if not isinstance(value, abc.Mapping):
            return False
        return all(map(keys.holds, value)) and all(map(items.holds, value.values()))


def _is_pair(wire: Any) -> bool:
    return type(wire) is list and len(wire) == 2
