"""Which of the things that the user gave had an effect, so that the others can be named.

Tables, JSON objects and TOML sections note each key that is looked up, so a format need do nothing for it.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MOST_NAMED = 100


@dataclasses.dataclass
class Keys:
    """The names of one kind in a whole dataset, such as its columns. One use anywhere counts."""

    given: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)


class Usage:
    def __init__(self) -> None:
        self._kinds: dict[str, Keys] = {}

    def track(self, heading: str, names: Iterable[str] = ()) -> Keys:
        """Notes names that were given. Those that stay unused are listed after `heading`."""
        keys = self._kinds.get(heading) or self._kinds.setdefault(heading, Keys())
        keys.given.update(names)
        return keys

    def warnings(self) -> Iterator[str]:
        for heading, keys in self._kinds.items():
            if unused := sorted(keys.given - keys.used):
                yield f"{heading}: {list_some(unused, MOST_NAMED)}."


class Fields(Mapping[str, Any]):
    """A JSON object or TOML table that notes the keys whose values are taken."""

    def __init__(self, values: Mapping[str, Any], keys: Keys) -> None:
        self._values, self._keys = values, keys
        keys.given.update(values)

    def under(self, others: Mapping[str, Any]) -> "Fields":
        """These fields, with others laid over them."""
        return Fields({**self._values, **others}, self._keys)

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        self._keys.used.add(key)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def list_some(names: list[str], most: int = 5) -> str:
    shown = ", ".join(name[:200] if name.isprintable() else ascii(name[:200]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
