"""Reading a YAML recipe."""

import dataclasses
import re
from typing import Any

import yaml

from reelfeed.errors import SettingsError
from reelfeed.settings import read_text

_NULLS = ("", "~", "null", "Null", "NULL")
_DEEPEST = 5  # A value in a list, in a choice, on one of a sweep's axes.
_MOST_VALUES = 20_000
_MOST_CHARACTERS = 2 << 20
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


def read_texts(path: str) -> dict[str, Any]:
    """Values stay text, or lists and mappings of text, until the flag's own type reads them.

    YAML's own guesses would make `1e-4` text, `no` false and `010` eight. Keys may be spelt as flags.
    """
    text = read_text(path, "config").replace("\N{NO-BREAK SPACE}", " ")
    try:
        # The composer recurses, so the parser's flat stream of events is measured first.
        size, depth = _Size(path), 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.NodeEvent):
                size.add(event, depth)
            depth += isinstance(event, yaml.CollectionStartEvent)
        root = yaml.compose(text, yaml.BaseLoader)
    except SettingsError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two: escapes past Unicode's end.
        raise SettingsError(f"The recipe {path} is not valid YAML:", *str(error).split("\n")) from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise SettingsError(f"The recipe {path} must be lines of `key: value`, with a space after the colon.")
    return {} if root is None else dict(_plain(root, _Size(path), depth=0))


@dataclasses.dataclass
class _Size:
    """Of what has been read so far. An alias counts as all that it stands for."""

    path: str
    num_values: int = 0
    num_characters: int = 0

    def add(self, item: yaml.Node | yaml.Event, depth: int) -> None:
        self.num_values += 1
        self.num_characters += len(item.value) if isinstance(item, yaml.ScalarNode) else 0
        if depth > _DEEPEST:
            raise self.refusal(item, "this is nested too deeply. A recipe is a flat list of `key: value`.")
        if self.num_values > _MOST_VALUES or self.num_characters > _MOST_CHARACTERS:
            raise self.refusal(
                item, f"with its aliases written out, it is over {_MOST_VALUES:,} values or 2 MB. Shorten it."
            )

    def refusal(self, item: Any, cause: str) -> SettingsError:
        return SettingsError(f"{self.path}, line {item.start_mark.line + 1}: {cause}")


def _plain(node: yaml.Node, size: _Size, depth: int) -> Any:
    size.add(node, depth)
    if isinstance(node, yaml.ScalarNode):
        if found := _NOT_TEXT.search(node.value):
            raise size.refusal(node, f"{found[0]!a} is no character. Put a Windows path in single quotes.")
        return None if node.style is None and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, size, depth + 1) for item in node.value]
    mapping = {}
    for key_node, value in node.value:
        if not isinstance(key := _plain(key_node, size, depth + 1), str):
            raise size.refusal(key_node, "a key must be the name of an option.")
        key = key.strip("-").replace("-", "_").lower()
        if key in mapping:
            raise size.refusal(key_node, f"{key} is set twice. Keep one.")
        mapping[key] = _plain(value, size, depth + 1)
    return mapping
