"""FLUX.2 and Qwen-Image-Edit, which take sources in their own ways."""

import functools
import json
import shutil

import diffusers
import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image

import reelfeed as rf
from reelfeed.api.outlook import Outlook
from reelfeed.cli import main
from reelfeed.editing import Dropout, predict_with_sources
from reelfeed.editing.settings import EditingSettings
from reelfeed.generation.generator import PromptSampler, read_requests
from reelfeed.generation.settings import SampleSettings
from reelfeed.loading.mixing import Mix
from reelfeed.scheduling import ScheduleSettings
from support import released
from support.datasets import jsonl
from support.editing_cases import give_qwen_its_processor
from support.media import write_image, write_video
from support.training import losses, on_ranks, run, run_each, stop_after, trained_weights

KLEIN, QWEN = "tiny:flux2-klein", "tiny:qwen-image-edit"
ENCODE = {"cache_dtype": "float32", "decode_workers": 1}
SIZES = {"a": (64, 64), "b": (64, 64), "wide": (96, 64), "tall": (64, 96)}
# The first two have one layout. The third has as many tokens in another.
EDITS = [
    (["a", "wide"], "add the hat"),
    (["b", "wide"], "add it"),
    (["a", "tall"], "add the hat"),
    (["b"], "recolour"),
    ([], "stripes"),
]


def write_edits(root, edits=EDITS):
    for tint, (name, size) in enumerate(SIZES.items()):
        write_image(root / f"{name}.png", *size, tint=tint)
    rows = []
    for number, (sources, text) in enumerate(edits):
        write_image(root / f"target{number}.png", 64, 64, index=number + 1)
        messages = [{"type": "image", "path": f"{name}.png"} for name in sources]
        target = {"type": "image", "path": f"target{number}.png", "role": "target"}
        rows.append({"messages": [*messages, {"type": "text", "text": text}, target]})
    (root / "edits.jsonl").write_text(jsonl(*rows))
    return root / "edits.jsonl"


def plan(data, model, **options):
    return rf.plan(rf.scan(data, scan_workers=1, **options), model, resolution=80)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_edits(tmp_path_factory.mktemp("edits"))


@pytest.fixture(scope="module")
def cache_of(data, tmp_path_factory):
    return functools.cache(lambda model: rf.encode(plan(data, model), tmp_path_factory.mktemp("c"), **ENCODE))


@functools.cache
def stock(name):
    model = rf.families.load(name)
    pipeline = getattr(diffusers, model.pipeline_class).from_pretrained(model.checkpoint.folder())
    pipeline.set_progress_bar_config(disable=True)
    if name == QWEN:
        give_qwen_its_processor(pipeline)
    return pipeline


def images(data, names):
    return [Image.open(data.parent / f"{name}.png") for name in names]


class Spy:
    def __init__(self, denoiser):
        self.denoiser, self.calls = denoiser, []

    def __call__(self, **arguments):
        self.calls.append(arguments)
        return self.denoiser(**arguments)


def assert_same_call(ours, theirs):
    for name in ours.keys() | theirs.keys():
        if isinstance(theirs.get(name), torch.Tensor):
            torch.testing.assert_close(ours[name], theirs[name], atol=2e-4, rtol=1e-4, msg=name)
        else:
            assert (ours.get(name) or None) == (theirs.get(name) or None), name


@pytest.mark.parametrize("name", [KLEIN, "tiny:flux2-dev", QWEN])
@torch.no_grad()
def test_training_and_sampling_give_the_denoiser_what_the_pipeline_does(name, data, cache_of, monkeypatch):
    model, pipeline, calls = rf.families.load(name), stock(name), []
    (sources, prompt), cpu = EDITS[0], torch.device("cpu")
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 5000)  # Both keep their size at this.
    noise = torch.randn(1, *model.spec.latent_shape(1, 64, 64), generator=torch.Generator().manual_seed(0))
    with pipeline.transformer.register_forward_hook(
        lambda _, __, *call: calls.append(call), with_kwargs=True
    ):
        pipeline(
            image=images(data, sources),
            prompt=prompt,
            height=64,
            width=64,
            num_inference_steps=2,
            output_type="latent",
            latents=pipeline._pack_latents(noise, 1, 16, 8, 8) if name == QWEN else noise[:, :, 0],
            **{"true_cfg_scale" if name == QWEN else "guidance_scale": 1.0},
        )
    theirs, (output,) = calls[-1]

    batch, spy = (
        next(iter(rf.Loader(cache_of(name).filter("path == 'target0.png'")))),
        Spy(model.load_denoiser()),
    )
    noisy = batch["tokens"].clone()
    noisy[batch["is_target"]] = theirs["hidden_states"][0, :16]
    predicted = predict_with_sources(model, spy, noisy, theirs["timestep"], batch)
    assert_same_call(spy.calls.pop(), theirs)
    torch.testing.assert_close(predicted[batch["is_target"]], output[0, :16], atol=2e-4, rtol=1e-4)

    paths = [data.parent / f"{each}.png" for each in sources]
    options = {"prompt": prompt, "sample_source": paths, "sample_steps": 2, "sample_guidance": 1}
    requests = read_requests(model, SampleSettings.from_options(options), (1, 80, 80))
    sampler = PromptSampler(model, requests, cpu, {"reference_resolution": 80})
    list(sampler.generate({"transformer": spy}, torch.float32))
    assert_same_call(spy.calls[-1], theirs)


@torch.no_grad()
def test_each_dropout_leaves_the_text_that_the_pipeline_makes_of_the_rest(data, cache_of):
    pipeline, seen = stock(QWEN), set()

    @functools.cache
    def expected(prompt, *sources):
        sizes = {"wide": (480, 320), "tall": (320, 480)}
        shown = [
            image.resize(sizes.get(name, (384, 384)), Image.LANCZOS)
            for name, image in zip(sources, images(data, sources), strict=True)
        ]
        return pipeline.encode_prompt(prompt, shown or None)[0][0]

    for batch in rf.Loader(cache_of(QWEN), 2, caption_dropout=0.5, image_dropout=0.5, epochs=8):
        for row, sample_id in enumerate(batch["sample_id"].tolist()):
            (sources, prompt), dropout = EDITS[sample_id], Dropout.draw(int(batch["seed"][row]), 0.5, 0.5, 0)
            sources = [] if dropout.images else sources
            assert (batch["segment_rows"] == row).sum() == len(sources) + 1
            text = batch["text_embeds"][row, batch["text_mask"][row]]
            torch.testing.assert_close(text, expected("" if dropout.text else prompt, *sources))
            seen.add(dropout)
    assert len(seen) == 4


def test_a_changed_source_is_encoded_again_with_its_texts_alone(data, cache_of, tmp_path):
    before, root = cache_of(QWEN), shutil.copytree(data.parent, tmp_path / "data")
    write_image(root / "tall.png", 64, 96, tint=7)
    changed = plan(root / "edits.jsonl", QWEN)
    after = rf.encode(changed, shutil.copytree(before.location, tmp_path / "cache"), **ENCODE)
    keys = [each.arrays["entry_key"][each.slots["texts"].entries] for each in (before, after)]
    assert (keys[0] != keys[1]).any(1).nonzero()[0].tolist() == [8, 9]  # The third's caption, and none.

    for part in (0, 1):
        joined = rf.encode(changed, after.location, part=(part, 2), **ENCODE)
    assert joined.fingerprint == after.fingerprint


def test_a_source_that_fails_to_decode_costs_only_its_samples(tmp_path):
    planned = plan(write_edits(tmp_path / "data", EDITS[2:4]), QWEN)
    (tmp_path / "data/tall.png").write_bytes(b"no image")
    cache = rf.encode(planned, tmp_path / "cache", **ENCODE)
    assert [each["path"] for each in cache.describe(range(len(cache)))] == ["target1.png"]
    assert {each["path"] for each in cache.failed} == {"tall.png", "target0.png"}


@pytest.mark.parametrize("name", [KLEIN, QWEN])
@torch.no_grad()
def test_samples_of_one_layout_share_a_batch_and_predict_as_they_do_alone(name, cache_of):
    model, cache = rf.families.load(name), cache_of(name)
    denoiser = model.load_denoiser()

    def predictions(batch_size):
        found = {}
        for batch in rf.Loader(cache, batch_size):
            ids = batch["sample_id"]
            predicted = predict_with_sources(model, denoiser, batch["tokens"], (ids + 1) / 6, batch)
            found[tuple(sorted(ids.tolist()))] = predicted.view(len(ids), -1)[ids.argsort()]
        return found

    together, alone = predictions(4), predictions(1)
    assert together.keys() == {(0, 1), (2,), (3,), (4,)}
    torch.testing.assert_close(together[0, 1], torch.cat([alone[0,], alone[1,]]), atol=1e-4, rtol=1e-4)
    [pack] = rf.Loader(cache, 5, pack=True)
    with pytest.raises(rf.ReelfeedError, match="Leave `pack` out"):
        predict_with_sources(model, denoiser, pack["tokens"], torch.ones(5), pack)


def test_the_repeats_of_full_batches_keep_their_batchs_layout_under_dropout(cache_of):
    for batch in rf.Loader(cache_of(KLEIN), 3, full_batches=True, image_dropout=0.3, epochs=4):
        first, *others = (batch["segment_grids"][batch["segment_rows"] == row].tolist() for row in range(3))
        assert others == [first] * 2
        assert len(batch["seed"].unique()) == 3


def test_batch_sizes_of_a_toml_file_hold_under_dropout(cache_of):
    data = Mix((cache_of(KLEIN),), batch_sizes=([(2, 1), (3, 3)],))
    batches = [each["sample_id"].tolist() for each in rf.Loader(data, image_dropout=1)]
    assert sorted(map(sorted, batches)) == [[0], [1], [2, 3, 4]]


def test_masks_and_plain_data_train_as_they_do_without_sources(tmp_path):
    for number in range(3):
        for tint, folder in enumerate(("target", "control", "masks")):
            write_image(tmp_path / folder / f"{number}.png", 48, 32, index=number, tint=tint)
    options = {"steps": 2, "batch_size": 2, "resolution": 48, "scan_workers": 1, "learning_rate": 1e-2}
    options |= {"masks": tmp_path / "masks", "cache": tmp_path / "cache", "holdout": 0.4, "eval_samples": 1}

    def train(output, **changes):
        run(tmp_path / output, tmp_path / "target", KLEIN, **options | ENCODE | changes)
        return losses(tmp_path / output)

    plain = train("plain")
    assert train("dropped", control=tmp_path / "control", image_dropout=1) == pytest.approx(plain, rel=1e-5)
    assert train("edit", control=tmp_path / "control") != pytest.approx(plain, rel=1e-5)
    assert losses(tmp_path / "edit", "tokens") == [2 * 2 * 6] * 2


def test_a_run_is_the_same_on_two_ranks_and_after_a_stop(data, cache_of, tmp_path, monkeypatch, caplog):
    options = {"data": cache_of(QWEN).location, "model": QWEN, "steps": 3, "learning_rate": 1e-2}
    options |= {"batch_size": 2, "batches_per_step": 2, "balance_ranks": 2, "image_dropout": 0.3}
    options |= {"caption_dropout": 0.3}
    run(tmp_path / "one", **options)
    on_ranks(2, run_each, [{"output": tmp_path / "two", "sharding": "full", **options}])
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)

    stop_after(monkeypatch, 2)
    run(tmp_path / "resumed", **options)
    assert len(losses(tmp_path / "resumed")) == 2
    monkeypatch.undo()
    run(tmp_path / "resumed", **options)
    torch.testing.assert_close(*(trained_weights(tmp_path / name) for name in ("resumed", "one")))
    assert "in its own way" not in caplog.text  # A checkpoint's defaults are not the user's choices.


def test_sampling_sizes_references_as_their_run_did(data, tmp_path, monkeypatch):
    options = {"resolution": 64, "reference_resolution": 40, "scan_workers": 1, "steps": 1}
    run(tmp_path, data, KLEIN, **options, **ENCODE)
    first = next(iter(rf.Loader(rf.Cache(tmp_path / "cache").filter("path == 'target0.png'"))))
    predict, sizes = rf.families.Flux2Klein.predict, []

    def noting(model, denoiser, noisy, sigma, batch):
        sizes.append([list(each.shape[2:]) for each in (*batch["source_latents"], noisy)])
        return predict(model, denoiser, noisy, sigma, batch)

    monkeypatch.setattr(rf.families.Flux2Klein, "predict", noting)
    flags = [f"--sample-source={data.parent / name}.png" for name in EDITS[0][0]]
    flags += ["--prompt", "add", "--sample-steps", "1", "--output", str(tmp_path / "edit.png")]
    assert not main(["sample", "--weights", str(tmp_path), *flags])
    assert sizes[0] == first["segment_grids"].tolist() == [[1, 4, 4], [1, 2, 3], [1, 4, 4]]
    assert Image.open(tmp_path / "edit.png").size == (64, 64)


def test_what_cannot_work_is_refused_before_encoding(data, cache_of, tmp_path):
    write_image(tmp_path / "after/a.png")
    write_video(tmp_path / "before/a.mp4", 2)
    with pytest.raises(rf.ReelfeedError, match=r"a\.mp4 is a video.*Save one frame"):
        plan(tmp_path / "after", KLEIN, control=tmp_path / "before")
    with pytest.raises(rf.ReelfeedError, match=r"no sample has a source.*`control`"):
        plan(tmp_path / "after", QWEN)
    with pytest.raises(rf.ReelfeedError, match="`planner` is for Bernini"):
        rf.encode(plan(data, KLEIN), tmp_path / "cache", planner="some/planner")
    with pytest.raises(rf.ReelfeedError, match="Name one with `sample_source`"):
        rf.sample(QWEN, prompt="edit", output=tmp_path / "out")
    with pytest.raises(rf.ReelfeedError, match="takes only images"):
        rf.sample(KLEIN, prompt="edit", sample_source=tmp_path / "before/a.mp4", output=tmp_path / "out")
    with pytest.raises(rf.ReelfeedError, match="Encode the data for this model"):
        run(tmp_path / "run", cache_of("tiny:qwen-image").location, QWEN)
    with pytest.raises(rf.ReelfeedError, match=r"before has `short='pad'`"):
        padded = {"data": tmp_path / "before", "short": "pad", "frames": 5}
        run(tmp_path / "run", [data, padded], "tiny:wan2.1-t2v", resolution=32, scan_workers=1)

    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows[0]["messages"][-1:] += [{"type": "image", "path": "b.png", "role": "target"}]
    (twice := shutil.copytree(data.parent, tmp_path / "twice") / "edits.jsonl").write_text(jsonl(*rows))
    assert "second target" in str(plan(twice, KLEIN).skipped.to_pylist())


def test_the_first_qwen_image_edit_is_refused_by_name(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "QwenImageEditPipeline"}')
    with pytest.raises(rf.ReelfeedError, match=r"the first Qwen-Image-Edit.*Use qwen-image-edit-2511"):
        rf.families.load(tmp_path)


def test_the_forecast_counts_the_sources_and_their_text(data, cache_of):
    planned, cache = plan(data, QWEN), cache_of(QWEN)
    of_plan, of_cache = (
        Outlook(rf.mix([each]), ScheduleSettings(batch_size=4), EditingSettings()).largest_batch(cache.spec)
        for each in (planned, cache)
    )
    assert of_plan.num_tokens == of_cache.num_tokens == 2 * (16 + 16 + 24)
    assert of_plan.text_tokens == pytest.approx(of_cache.text_tokens, rel=0.1)
    stored_bytes = sum(
        field.num_bytes for at in range(len(cache.arrays["entry_key"])) for field in cache.fields(at)
    )
    assert 2 * planned.expected_cache_bytes() == pytest.approx(stored_bytes, rel=0.25)


def test_the_forecast_covers_the_batches_that_dropout_joins(data, cache_of):
    cache, dropping = cache_of(KLEIN), EditingSettings(image_dropout=0.9)
    fullest = max(len(batch["seed"]) for batch in rf.Loader(cache, 4, image_dropout=0.9, epochs=3))
    for each in (plan(data, KLEIN), cache):
        largest = Outlook(rf.mix([each]), ScheduleSettings(batch_size=4), dropping).largest_batch(cache.spec)
        assert largest.shapes == ((1, 64, 64),) * fullest == ((1, 64, 64),) * 4


def test_a_cache_of_version_3_gives_the_same_batches():
    folder = released.GOLDEN / "editing-cache-v3"
    loader = rf.Loader(rf.Cache(folder / "cache"), 2, image_dropout=0.5, caption_dropout=0.5, epochs=4)
    for batch, stored in zip(loader, json.loads((folder / "batches.json").read_text()), strict=True):
        summary = released.summarise(batch)
        for key in ("tokens", "text_embeds", "segment_grids"):
            assert summary[key] == pytest.approx(stored[key])
