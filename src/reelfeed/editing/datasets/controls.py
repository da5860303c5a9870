"""Sources in a folder of their own, paired with their targets by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.names import extension, is_media, stem
from reelfeed.datasets.records import CONVERSATION_TYPE, skip_where, with_columns
from reelfeed.datasets.sidecars import list_items
from reelfeed.datasets.source import Source
from reelfeed.datasets.tables.rows import whole
from reelfeed.datasets.text import fold
from reelfeed.editing.datasets.messages import BadMessages, Message, check_media
from reelfeed.errors import SettingsError

_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})", re.DOTALL)
_UNPAIRED = (
    "A control file that fits no target. Name it as its target: a.png, or a_0.png, a_1.png for several."
)


def pair_controls(source: Source, records: pa.Table, group: int, folder: str) -> pa.Table:
    """Gives each usable record of a group its sources, or the reason why it has none."""
    if source.tree.folder(folder).error:
        raise SettingsError(f"control: there is no folder {folder!r}. Check the path.")
    if source.is_folder and f"{source.root}/".startswith(f"{folder}/"):
        raise SettingsError(
            f"The control folder {folder} holds the targets too. Keep sources in a folder of their own."
        )
    below = source.tree.walk(folder)
    source.searched += below
    locations = [item.location for item in list_items(source, below)]
    source.unused_reasons.update(dict.fromkeys(locations, _UNPAIRED))

    is_chosen = whole(pc.and_(pc.equal(records["group"], group), records["reason"].is_null()))
    targets = records.select(["path", "location", "conversation"]).filter(is_chosen)
    if targets["conversation"].null_count < len(targets):
        raise SettingsError("This dataset names its own sources. Leave the control folder out.")
    paths = targets["path"].to_pylist()
    controls = _Controls(source, folder, locations, paths)
    # A size of their own, as musubi's control_resolution gives, makes them references.
    is_paired = False if source.groups and "reference_resolution" in source.groups[group] else None

    conversations, problems = [], []
    for path, location in zip(paths, targets["location"].to_pylist(), strict=True):
        try:
            sources = [Message(None, control, False, is_paired) for control in controls.of(path)]
            messages, problem = check_media([*sources, Message(), Message(None, location, True)]), None
        except BadMessages as error:
            messages, problem = [], str(error)
        conversations.append({"messages": messages})
        problems.append(problem)

    places = pa.array(is_chosen.to_numpy(zero_copy_only=False).cumsum() - 1)
    places = pc.if_else(is_chosen, places, None)
    paired = pa.array(conversations, CONVERSATION_TYPE).take(places)
    reasons = pa.array(problems, pa.string()).take(places)
    records = with_columns(records, conversation=pc.coalesce(paired, records["conversation"]))
    return skip_where(records, reasons.is_valid(), reasons)


class _Controls:
    """The files of a control folder, by the name of the target that each belongs to."""

    def __init__(self, source: Source, folder: str, locations: Sequence[str], targets: Sequence[str]) -> None:
        self._source, self._folder = source, source.show(folder)
        self._claims = Counter(tail for name in set(map(_name, targets)) for tail in _tails(name))
        self._files: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for location in locations:
            name = _name(location[len(folder) + 1 :])
            # a_0.png is the one source of a target a_0.png, if there is one, and not the first of a.png.
            numbered = None if name in self._claims else _NUMBERED.fullmatch(name)
            owner, number = (numbered[1], int(numbered[2])) if numbered else (name, -1)
            self._files[owner][number].append(location)

    def of(self, path: str) -> list[str]:
        """`images/x/a.jpg` takes those of the first of `images/x/a`, `x/a` and `a` that has any."""
        tail = next((tail for tail in _tails(_name(path)) if tail in self._files), None)
        if tail is None:
            name = stem(path.rpartition("/")[2])
            raise BadMessages(f"Its partner is missing: add {name} or {name}_0 to {self._folder}.")
        if self._claims[tail] > 1 and tail != _name(path):
            raise BadMessages(
                f"Targets in several folders have its name, so its partner in {self._folder} is in doubt. "
                "Give the control folder the same subfolders."
            )
        numbers = sorted(self._files[tail])
        counted = [number for number in numbers if number >= 0]
        if counted and counted[-1] - counted[0] >= len(counted):
            self._source.warn(f"Some numbered sources in {self._folder} skip a number. Check for lost files.")
        return [self._choose(self._files[tail][number], path) for number in numbers]

    def _choose(self, rivals: list[str], path: str) -> str:
        fitting = [each for each in rivals if len(rivals) == 1 or extension(each) == extension(path)]
        if len(fitting) != 1:
            names = " and ".join(map(self._source.show, rivals))
            raise BadMessages(f"{names} both fit it as a partner. Remove or rename one.")
        return fitting[0]


def _name(path: str) -> str:
    return fold(stem(path) if is_media(path) else path)


def _tails(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
