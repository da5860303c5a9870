"""The planner stream's words and lengths, so that a loader needs no model, and packs before it reads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.cache import Stored
from reelfeed.cache.index import Index, parse_layout
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.editing.layout import write_script
from reelfeed.editing.messages import NUM_DROPOUTS, Dropout, Medium, Message, Text
from reelfeed.editing.plan import EditingPlan
from reelfeed.editing.planner_model import Planner
from reelfeed.editing.template import MERGE_SIZE, ChatTemplate
from reelfeed.encoding.session import Session


class Scripts(NamedTuple):
    keys: Keys
    tokenizer_key: Keys
    num_tokens: NDArray[np.int32]


def encode_scripts(
    session: Session, plan: EditingPlan, kept: NDArray[np.intp], feature_keys: Keys, planner: Planner
) -> Scripts:
    """For the `kept` samples, whose media have `feature_keys`. context/layout.py describes the result."""
    template, ranks = ChatTemplate(planner.tokenizer), session.ranks
    layouts = Index(session.folder).find(feature_keys)["layout"]
    offsets = np.append(0, np.cumsum(np.diff(plan.media_offsets)[kept]))
    leads = plan.messages["lead"].to_numpy()

    scripts: list[bytes] = []
    num_tokens = []
    for place in np.array_split(np.arange(len(kept)), ranks.world_size)[ranks.rank].tolist():
        own_layouts = layouts[offsets[place] : offsets[place + 1]].to_pylist()
        variants = list(_variants(plan, kept[place], leads, own_layouts))
        scripts += map(write_script, variants)
        task = plan.tasks[plan.task_ids[kept[place]]]
        num_tokens.append(np.max([_count_tokens(template, variant, task) for variant in variants], axis=0))

    counted = ranks.gather(np.array(num_tokens, np.int32).tobytes())
    return Scripts(
        _store(session, "script", scripts),
        _store(session, "tokenizer", [] if ranks.rank else [planner.tokenizer.to_str().encode()]),
        np.frombuffer(b"".join(counted), np.int32).reshape(-1, NUM_DROPOUTS),
    )


def _variants(
    plan: EditingPlan, sample_id: int, leads: NDArray[np.int64], layouts: Sequence[str]
) -> Iterator[list[Message]]:
    """A sample's messages with each of its captions. The media have their grids, and no tensors."""
    lead, first_medium = plan.clips.row[sample_id], plan.media_offsets[sample_id]
    start, end = leads.searchsorted([lead, lead + 1])
    messages: list[Message | None] = []
    numbers = iter(range(len(layouts)))
    for row in plan.messages[start:end].to_pylist():
        if row["row"] is None:
            messages.append(None if row["text"] is None else Text(row["text"], is_target=row["is_target"]))
            continue
        number = next(numbers)
        t, h, w, _ = parse_layout(layouts[number])[0].shape
        grid = (t, h * MERGE_SIZE, w * MERGE_SIZE)
        is_video = plan.is_video[first_medium + number]
        messages.append(
            Medium("video" if is_video else "image", is_target=row["is_target"], feature_grid=grid)
        )
    for caption in plan.catalog.table["captions"][lead].as_py():
        yield [message or Text(caption) for message in messages]


def _count_tokens(template: ChatTemplate, messages: list[Message], task: str) -> list[int]:
    streams = (template(Dropout.numbered(number).apply(messages), task) for number in range(NUM_DROPOUTS))
    return [sum(len(span.token_ids) for span in stream) for stream in streams]


def _store(session: Session, name: str, own: Sequence[bytes]) -> Keys:
    """Stores each rank's texts, and returns the keys of all, rank after rank."""
    own_keys = make_keys({"entry": name}, own)
    gathered = session.ranks.gather(own_keys.tobytes())
    keys = np.frombuffer(b"".join(gathered), np.uint8).reshape(-1, own_keys.shape[1])
    places = session.missing(keys) - sum(map(len, gathered[: session.ranks.rank])) // keys.shape[1]
    with session.writer("uint8") as writer:
        for place in places[(places >= 0) & (places < len(own))].tolist():
            writer.add(
                own_keys[place].tobytes(), {name: Stored("uint8", (len(own[place]),), memoryview(own[place]))}
            )
    return keys
