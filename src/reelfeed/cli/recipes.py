"""Reading a YAML recipe."""

from typing import Any

import yaml

from reelfeed.errors import SettingsError
from reelfeed.settings import read_text

_NULLS = ("", "~", "null", "Null", "NULL")


def read_texts(path: str) -> dict[str, Any]:
    """Values stay text, or lists and mappings of text, until the flag's own type reads them.

    YAML's own guesses would make `1e-4` text, `no` false and `010` eight. Keys may be spelt as flags.
    """
    try:
        root = yaml.compose(read_text(path, "config").replace("\N{NO-BREAK SPACE}", " "), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SettingsError(f"The recipe {path} is not valid YAML: {error}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise SettingsError(f"The recipe {path} must be lines of `key: value`, with a space after the colon.")
    return {} if root is None else dict(_plain(root, path, depth=0))


def _plain(node: yaml.Node, path: str, depth: int) -> Any:
    where = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in _NULLS else node.value
    if depth > 3:  # A sweep's axis of lists is the deepest, and aliases could nest without end.
        raise SettingsError(f"{where} is nested too deeply. A recipe is a flat list of `key: value`.")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, depth + 1) for item in node.value]
    mapping = {}
    for key_node, value in node.value:
        key = str(key_node.value).strip("-").replace("-", "_").lower()
        if key in mapping:
            raise SettingsError(f"{path}, line {key_node.start_mark.line + 1}: {key} is set twice. Keep one.")
        mapping[key] = _plain(value, path, depth + 1)
    return mapping
