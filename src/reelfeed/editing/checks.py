"""Which data a family can edit with. All this is known before anything is encoded."""

from reelfeed.cache.dataset import EDITING_KEY, Cache
from reelfeed.editing.plan import EditingPlan
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.planning import BaseDataset, Plan
from reelfeed.settings import warn_on_rank0

_FAMILIES_THAT_EDIT = (
    "For images, use flux2-klein, flux2-dev or qwen-image-edit, and for videos a text-to-video family that "
    "can pack sequences, such as wan2.1-t2v."
)


def require_editable(model: Model) -> None:
    if not _can_edit(model):
        raise SettingsError(f"{model.family} cannot take sources. {_FAMILIES_THAT_EDIT}")


def warn_of_unusable_sources(plan: Plan, model: Model) -> None:
    """It is no error, because a user's own denoiser may train on what this model's encoders make."""
    if plan.is_editing and not _can_edit(model):
        warn_on_rank0(
            f"{model.family} cannot take sources, so `train` refuses these samples. {_FAMILIES_THAT_EDIT}"
        )


def require_needed_sources(dataset: BaseDataset, model: Model) -> None:
    """Made-up latents pass, since they only time the denoiser."""
    is_plain = dataset.is_target.all() if isinstance(dataset, EditingPlan) else not dataset.is_editing
    if model.text_tokens_per_source and is_plain and isinstance(dataset, Plan | Cache):
        raise SettingsError(
            f"{model.family} edits images, and no sample has a source. Name their folder with `control`, or "
            "choose a text-to-image family, such as qwen-image."
        )


def require_trainable(dataset: BaseDataset, model: Model) -> None:
    require_needed_sources(dataset, model)
    if not dataset.is_editing:
        return
    require_editable(model)
    if isinstance(dataset, Cache) and dataset.spec:
        extras = dataset.extras[EDITING_KEY]
        stored = (extras.get("is_stacked", False), extras.get("texts_see_sources", False))
        if stored != (model.takes_sources, model.text_tokens_per_source > 0):
            raise SettingsError(
                f"The cache {dataset.location} was encoded for {dataset.spec.family}, which does not take "
                f"sources as {model.family} does. Encode the data for this model."
            )


def _can_edit(model: Model) -> bool:
    return model.takes_sources or (model.can_pack and not model.spec.condition_shapes)
