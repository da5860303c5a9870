"""What a captioner is asked, and which of its answers are captions."""

import abc
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from reelfeed.datasets.rows import whole_characters

if TYPE_CHECKING:
    from PIL.Image import Image

_STYLE = (
    "Write one plain paragraph of at most 80 words. Begin with the subject, and say only what can be seen."
)
_OF_IMAGE = f"Describe this image: the subject, the setting, the framing, the light and the style. {_STYLE}"
_OF_CLIP = (
    "Describe the video as a whole, and not frame by frame: the subject and what it does, the setting, the "
    f"framing, how the camera moves, the light and the style. {_STYLE}"
)
_ATTEMPTS = 3
_THOUGHT = r"[<\[◁]{}(?:think|thinking|thought|reasoning)[>\]▷]"
_WRAPPING = re.compile(r"</?answer>|<\|\w+\|>|^```\w*|```$|^\**caption\**:\**", re.IGNORECASE)
_REFUSAL = re.compile(
    r"((i'm|i am) (very |so |really )?sorry|sorry, (but )?i\b|i apologi[sz]e|as an ai\b|"
    r"(unfortunately,? )?(i can't|i cannot|i can not|i won't|i will not|i (do not|don't) see an|"
    r"(i'm|i am) (unable|not able)))",
    re.IGNORECASE,
)


class NoCaption(Exception):
    """One clip gets none. The message says why, and what may help."""


class RequestFailed(NoCaption):
    """The model gave no answer at all, so other clips may well fare the same."""


class Answer(NamedTuple):
    text: str
    is_cut_off: bool = False
    is_refusal: bool = False


class Captioner(abc.ABC):
    name: str
    num_at_once = 1

    @abc.abstractmethod
    def ask(self, frames: Sequence["Image"], prompt: str, is_retry: bool) -> Answer:
        """A retry allows a longer answer, and one that differs. Raises `NoCaption` or `ReelfeedError`."""

    def describe(self, frames: Sequence["Image"], seconds: float, prompt: str | None) -> str:
        """`seconds` is the length of the clip that the frames come from."""
        question = prompt or (_OF_CLIP if len(frames) > 1 else _OF_IMAGE)
        if len(frames) > 1:
            preface = f"These are {len(frames)} frames of one video of {seconds:.1f} seconds, in order."
            question = f"{preface} {question}"
        for attempt in range(_ATTEMPTS - 1):
            answer = self.ask(frames, question, is_retry=attempt > 0)
            try:
                return caption_of(answer)
            except NoCaption:
                continue
        return caption_of(self.ask(frames, question, is_retry=True))


def caption_of(answer: Answer) -> str:
    """One line, without the model's thoughts. Some chat templates open those in the prompt."""
    text = re.split(_THOUGHT.format("/"), whole_characters(answer.text), flags=re.IGNORECASE)[-1]
    text = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", _WRAPPING.sub("", text.strip())).split())
    if answer.is_refusal or _REFUSAL.match(text.replace("\u2019", "'")):
        said = f" ({text[:100]!r})" if text else ""
        raise NoCaption(f"The captioner refused{said}. Write this caption yourself, or use another one.")
    if answer.is_cut_off or re.search(_THOUGHT.format(""), text, re.IGNORECASE):
        raise NoCaption("The answer was cut off. Ask for a shorter one with `prompt`.")
    if re.fullmatch(r'"[^"]*"', text):
        text = text[1:-1].strip()
    if not re.search(r"\w", text):
        raise NoCaption("The answer was empty. Try another `prompt` or `captioner`.")
    return text
