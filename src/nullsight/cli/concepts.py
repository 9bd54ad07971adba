"""`nullsight concepts`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nullsight.cli.options import REPORT_FOLDER, Device, Model, Out, Trust, Weights, gate
from nullsight.cli.settings import parse_epsilon
from nullsight.errors import InputError, printable

if TYPE_CHECKING:
    from torch import Tensor

_MOST_FILES = 1000


def concepts(
    model: Model,
    target: Annotated[str, typer.Option("--class", help="The class to explain, by name or index.")],
    images: Annotated[Path, typer.Option(help="A folder of images of that class.")],
    concept: Annotated[list[Path], typer.Option(help="A folder of one concept's examples. Repeat for more.")],
    negatives: Annotated[Path, typer.Option(help="A folder of unrelated images, ideally a few hundred.")],
    layer: Annotated[list[str] | None, typer.Option(help="A layer to test. Repeat for more; three by default.")] = None,
    epsilon: Annotated[str, typer.Option(help="How far each pixel may move, on a scale of 0 to 1.")] = "8/255",
    probe: Annotated[str, typer.Option(help="ridge, sgd or mean.")] = "ridge",
    runs: Annotated[int, typer.Option(help="Negative sets for each score.")] = 70,
    tokens: Annotated[int, typer.Option(help="The most examples to use of each concept.")] = 50,
    visualize: Annotated[bool, typer.Option(help="Draw faceted visualisations.")] = True,
    defend: Annotated[bool, typer.Option(help="Try the token screen against the forgeries.")] = True,
    witnesses: Annotated[bool, typer.Option(help="Save the forged tokens, and show tokens on the page.")] = True,
    weights: Weights = None,
    trust: Trust = False,
    device: Device = None,
    fail_above: Annotated[
        float | None, typer.Option(help="Exit with 1 if a larger share of layers is forged or inconclusive.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds every random draw.")] = 0,
    out: Out = REPORT_FOLDER,
) -> None:
    """Find which concepts matter for a class, and how easily their examples could be used to fake that."""
    budget, in_deviations = parse_epsilon(epsilon)
    if in_deviations:
        raise InputError(f"--epsilon is {epsilon!r}; for pixels, expected a number or a fraction, such as 8/255.")
    if blocker := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise InputError(f"--out is {out}, but {blocker} is a file. Choose a folder.")

    from nullsight.cli.loading import open_model
    from nullsight.concepts.audit.run import audit_concepts
    from nullsight.concepts.report.terminal import show
    from nullsight.reports.base import check_gate

    if fail_above is not None:
        check_gate(fail_above)
    network = open_model(model, weights, device, trust=trust)
    members, sets, pool = read_examples(network, images, concept, negatives)
    report = audit_concepts(
        network,
        members,
        target,
        sets,
        pool,
        layers=layer or None,
        epsilon=budget,
        runs=runs,
        probe=probe,
        most_tokens=tokens,
        visualize=visualize,
        defend=defend,
        progress=True,
        seed=seed,
    )
    # Folders are named without their paths, which a shared page should not give away.
    sources = {"images": images.resolve().name, "negatives": negatives.resolve().name}
    described = report.subject["model"] | {"name": Path(model).name if Path(model).exists() else model}
    report = replace(report, subject={**report.subject, "model": described, "sources": sources})
    page = report.save(out, witnesses=witnesses)
    show(report)
    typer.echo(f"Report: {printable(str(page))}")
    gate(report, fail_above)


def read_examples(
    model: Any, images: Path, concepts: list[Path], negatives: Path
) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The class's images, each concept's tokens by its folder's name, and the negatives, prepared for the model."""
    from nullsight.files.images import common_size, list_images, read_images

    named = {folder.resolve().name: folder for folder in concepts}
    if len(named) < len(concepts):
        raise InputError("Two --concept folders have the same name, which is what names a concept. Rename one.")
    files = {folder: _thinned(list_images(folder), folder) for folder in (images, negatives, *concepts)}
    prepare, size = getattr(model, "prepare", None), getattr(model, "input_shape", None) or common_size(files[images])
    read = {folder: read_images(paths, prepare=prepare, size=size) for folder, paths in files.items()}
    return read[images], {name: read[folder] for name, folder in named.items()}, read[negatives]


def _thinned(paths: list[Path], folder: Path) -> list[Path]:
    """At most `_MOST_FILES`, evenly spread: the audit samples fewer still, and a whole data set would fill memory."""
    from nullsight.core.inputs import thinned

    kept = thinned(paths, _MOST_FILES)
    if len(kept) < len(paths):
        typer.echo(f"Reading {len(kept)} of the {len(paths)} images in {printable(str(folder))}.", err=True)
    return kept
