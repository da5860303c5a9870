"""Reading a YAML recipe."""

from typing import Any

import webencodings
import yaml

from reelfeed import storage
from reelfeed.errors import SettingsError

_LARGEST_BYTES = 1 << 20
_NULLS = ("", "~", "null", "Null", "NULL")


def read_recipe(path: str) -> dict[str, Any]:
    """Values stay text, or lists and mappings of text, until the flag's own type reads them.

    YAML's own guesses would make `1e-4` text, `no` false and `010` eight. Keys may be spelt as flags.
    """
    try:
        if storage.size_bytes(path) > _LARGEST_BYTES:
            raise SettingsError(f"The recipe {path} is over the limit of 1 MB. Is it the right file?")
        text, _ = webencodings.decode(storage.read_bytes(path), "utf-8", errors="strict")
        root = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), yaml.BaseLoader)
    except OSError as error:
        raise SettingsError(f"The recipe {path} cannot be read: {error.strerror}. Check its path.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(
            f"The recipe {path} is not UTF-8 (byte {error.start}). Save it as UTF-8."
        ) from error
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
