"""Testing with concept activation vectors (Kim et al. 2018)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from nullsight.concepts.activations.layers import resolve_layers
from nullsight.concepts.activations.reader import Reader, open_reader
from nullsight.concepts.inputs import as_examples, sample_rows
from nullsight.concepts.scoring.probes import find_probe
from nullsight.concepts.scoring.scorer import LEAST_NEGATIVES, LEAST_TOKENS, Score, Scorer
from nullsight.errors import InputError, check_count
from nullsight.families.networks.passes.layers import Layer

# Larger sets are sampled down to these sizes: the fits grow with the cube of one and memory with the other.
MOST_TOKENS = 250
MOST_NEGATIVES = 1000
_BYTES_PER_PASS = 2**30


def tcav(
    model: nn.Module,
    images: Any,
    target: int | str,
    concept: Any,
    negatives: Any,
    *,
    layers: Layer | Sequence[Layer] | None = None,
    runs: int = 70,
    probe: str = "ridge",
    predicted_only: bool = True,
    permutations: int | None = None,
    seed: int = 0,
) -> dict[str, Score]:
    """How much the concept matters for the class `target`, by layer.

    `images`, the tokens `concept` and the pool `negatives` are batches as the model takes them. Each of the `runs`
    fits a `probe` ("ridge", "sgd" or "mean") of the tokens against a fresh draw from the pool. For a relative score,
    pass another concept's tokens as `negatives`. Only images predicted as the class count, unless `predicted_only`
    is False.
    """
    if isinstance(concept, Mapping) or isinstance(target, list | tuple):
        raise InputError("ns.tcav takes one class and one batch of tokens. For several, use tcav_many.")
    scores = tcav_many(
        model,
        {target: images},
        {"concept": concept},
        negatives,
        layers=layers,
        runs=runs,
        probe=probe,
        predicted_only=predicted_only,
        permutations=permutations,
        seed=seed,
    )
    return {layer: score for (_, _, layer), score in scores.items()}


def tcav_many(
    model: nn.Module,
    classes: Mapping[Any, Any],
    concepts: Mapping[str, Any],
    negatives: Any,
    *,
    layers: Layer | Sequence[Layer] | None = None,
    runs: int = 70,
    probe: str = "ridge",
    predicted_only: bool = True,
    permutations: int | None = None,
    seed: int = 0,
) -> dict[tuple[Any, str, str], Score]:
    """Scores by (class, concept, layer). `classes` maps each class to its images, `concepts` each name to its tokens.

    The negatives pass through the model once for all of them, and the p-values are corrected for all of them.
    """
    check_count("runs", runs)
    if permutations is not None:
        check_count("permutations", permutations, least=19)
    fitter = find_probe(probe)
    pool = sample_rows(as_examples(negatives, model, "negatives", least=LEAST_NEGATIVES), MOST_NEGATIVES, seed)
    tokens = {name: sample_rows(x, MOST_TOKENS, seed) for name, x in as_concepts(concepts, model, pool).items()}
    if not isinstance(classes, Mapping) or not classes:
        raise InputError("classes must map at least one class to its images, as in {340: zebras}.")
    images = {target: as_examples(x, model, "class images", like=pool) for target, x in classes.items()}

    scores: dict[tuple[Any, str, str], Score] = {}
    with open_reader(model, pool) as reader:
        modules = resolve_layers(reader, layers, pool)
        indices = {target: reader.class_index(target) for target in images}
        tests = len(images) * len(tokens) * len(modules)
        for group in _groups(reader, modules, pool):
            taps = [modules[name] for name in group]
            gradients = [
                reader.class_gradients(taps, x, indices[target], predicted_only=predicted_only)
                for target, x in images.items()
            ]
            scorers = [
                Scorer(pooled, by_class, probe=fitter, runs=runs, tests=tests, permutations=permutations, seed=seed)
                for pooled, *by_class in zip(reader.activations(taps, pool), *gradients, strict=True)
            ]
            for concept, concept_tokens in tokens.items():
                for layer, scorer, values in zip(group, scorers, reader.activations(taps, concept_tokens), strict=True):
                    scores.update(zip([(k, concept, layer) for k in images], scorer.scores(values), strict=True))
            del scorers, scorer
    return scores


def as_concepts(concepts: Mapping[str, Any], model: nn.Module, like: Tensor) -> dict[str, Tensor]:
    """Each concept's tokens, checked."""
    if not isinstance(concepts, Mapping) or not concepts:
        raise InputError("concepts must map at least one name to its tokens, as in {'striped': tokens}.")
    return {
        name: as_examples(tokens, model, f"tokens of {name!r}", like=like, least=LEAST_TOKENS)
        for name, tokens in concepts.items()
    }


def _groups(reader: Reader, modules: dict[str, nn.Module], pool: Tensor) -> Iterator[list[str]]:
    """Runs of layers whose activations on the pool fit in memory together."""
    group: list[str] = []
    held = 0
    samples = reader.activations(list(modules.values()), pool[:2])
    for name, sample in zip(modules, samples, strict=True):
        size = sample[0].nbytes * len(pool)
        if group and held + size > _BYTES_PER_PASS:
            yield group
            group, held = [], 0
        group.append(name)
        held += size
    yield group
