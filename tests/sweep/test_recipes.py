import csv
import json
from pathlib import Path

import pytest

import reelfeed as rf
from reelfeed.cli import main, train
from reelfeed.cli.flags import Parser, given
from reelfeed.cli.recipes import read_texts
from reelfeed.planning import PlanSettings
from reelfeed.training.shapes import synthetic_shapes

RECIPES = Path(__file__).parents[2] / "recipes"
EVERY_RECIPE = sorted(RECIPES.glob("**/*.yaml"))


def parse(recipe):
    parser = Parser()
    train.add_flags(parser)
    return parser.parse(["synthetic:", "--config", str(recipe), "--output", "unused"])


@pytest.mark.parametrize("recipe", EVERY_RECIPE, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_recipe_has_valid_settings(recipe, tmp_path):
    assert main(["sweep", str(recipe), "--data=synthetic:", f"--output={tmp_path}", "--dry-run"]) == 0
    assert f"recipes/{recipe.parent.name}/{recipe.name}" in recipe.read_text()
    if "axes" not in read_texts(str(recipe)):
        assert parse(recipe).model


@pytest.mark.parametrize(
    ("name", "batch_size", "steps", "latent_shape"),
    [
        ("flux", 10, 100, (16, 1, 64, 64)),
        ("sdxl", 20, 200, (4, 1, 128, 128)),
        ("hunyuan-video", 1, 100, (16, 3, 68, 120)),
        ("mochi", 1, 100, (12, 2, 68, 120)),
        ("wan-i2v", 1, 100, (16, 3, 68, 120)),
    ],
)
def test_benchmark_recipes_give_the_originals_batches(name, batch_size, steps, latent_shape):
    args = parse(RECIPES / "benchmark" / f"{name}.yaml")
    shapes = synthetic_shapes(
        args.data, batch_size, given(args, PlanSettings), rf.families.load(args.model).spec
    )
    batch = next(iter(rf.Loader(rf.synthetic.latents(shapes, args.model), batch_size=args.batch_size)))
    assert (args.steps, batch["latents"].shape) == (steps, (batch_size, *latent_shape))


def test_the_stock_sweep_measures_the_real_trainer(tmp_path):
    small = ["--model=tiny:flux-dev", "--height=32", "--width=32", "--steps=7", "--device=cpu"]
    one_run = ["--processes=1", "--compile=false", "--batch-size=3"]
    recipe = RECIPES / "benchmark" / "flux-sweep.yaml"
    assert main(["sweep", str(recipe), f"--output={tmp_path}", *small, *one_run]) == 0

    (row,) = csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())
    lines = (tmp_path / "runs" / row["key"] / "train" / "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["wall_seconds"] for line in lines]
    assert (row["status"], len(seconds)) == ("success", 7)
    assert float(row["samples_per_second"]) == pytest.approx(6 / sum(seconds[5:]), rel=1e-4)
    assert not list(tmp_path.glob("**/*.safetensors"))
