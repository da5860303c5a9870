"""Which of the things that the user gave had an effect, so that the others can be named.

Tables, JSON objects and TOML sections note each key that is looked up, so a format need do nothing for it.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MOST_NAMED = 100
COLUMNS = "These columns are not read"
JSON_KEYS = "These JSON keys are not read"


@dataclasses.dataclass
class Keys:
    """The names of one kind in a whole dataset, such as its columns. One use anywhere counts."""

    given: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)
    entries: dict[str, "Keys"] = dataclasses.field(default_factory=dict)  # whose own keys count apart

    def unused(self) -> set[str]:
        """A key that has an effect in another entry is named with its own."""
        names = self.given - self.used
        for entry, keys in self.entries.items():
            names |= {f"{name} in {entry}" if name in self.used else name for name in keys.unused()}
        return names


class Usage:
    def __init__(self) -> None:
        self._kinds: dict[str, Keys] = {}

    def track(self, heading: str, names: Iterable[str] = ()) -> Keys:
        """Notes names that were given. Those that stay unused are listed after `heading`."""
        keys = self._kinds.get(heading) or self._kinds.setdefault(heading, Keys())
        keys.given.update(names)
        return keys

    def as_lists(self) -> list[tuple[str, list[str], list[str]]]:
        """Each heading, with the names that were given and those that were used."""
        return [(heading, list(keys.given), list(keys.used)) for heading, keys in self._kinds.items()]

    def warnings(self) -> Iterator[str]:
        for heading, keys in self._kinds.items():
            if unused := sorted(keys.unused()):
                yield f"{heading}: {list_some(unused, MOST_NAMED)}."


class Fields(Mapping[str, Any]):
    """A JSON object or TOML table that notes the keys whose values are taken."""

    def __init__(self, values: Mapping[str, Any], keys: Keys) -> None:
        self._values, self._keys = values, [keys]
        keys.given.update(values)

    @property
    def unnoted(self) -> Mapping[str, Any]:
        """The values, for a look that does not count as using them."""
        return self._values

    def under(self, others: Mapping[str, Any], entry: str) -> "Fields":
        """These fields, with those of one entry laid over them."""
        fields = Fields(others, self._keys[0].entries.setdefault(entry, Keys()))
        fields._values = {**self._values, **others}
        fields._keys += self._keys
        return fields

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        for keys in self._keys:
            keys.used.add(key)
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
