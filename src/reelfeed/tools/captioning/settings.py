"""The options of `caption`."""

import dataclasses

from reelfeed.settings import Need, Settings, setting

DEFAULT_CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
KEY_VARIABLE = "OPENAI_API_KEY"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptionSettings(Settings):
    server: str | None = setting(
        None,
        "The URL of an OpenAI-compatible server, such as http://localhost:8000/v1. If it wants a key, put "
        f"that in the environment as {KEY_VARIABLE}.",
    )
    captioner: str | None = setting(
        None,
        "The model that writes the captions: a hub id or folder for transformers or, with `server`, its name "
        f"there. Default: {DEFAULT_CAPTIONER}, or the server's only model.",
    )
    prompt: str | None = setting(
        None, "What the captioner is asked. Default: to describe what is seen, in one plain paragraph."
    )
    caption_frames: int = setting(
        8, "The most frames of a clip that the captioner is shown.", minimum=1, maximum=256
    )
    requests: int = setting(
        4,
        "How many requests the server gets at once.",
        minimum=1,
        maximum=256,
        needs=[Need(lambda s: s.server, "without `server`")],
    )
    device: str | None = setting(
        None,
        "Where a local captioner runs, such as cuda:1 or cpu. Default: the GPU.",
        needs=[Need(lambda s: not s.server, "with `server`")],
    )
