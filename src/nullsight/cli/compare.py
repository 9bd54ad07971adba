"""`nullsight compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nullsight.cli import options
from nullsight.cli.questions import AttackOptions, column_names
from nullsight.cli.settings import parse_rows
from nullsight.cli.subjects import DataOptions, ModelOptions
from nullsight.errors import InputError, printable


def compare(
    models: Annotated[
        list[str], Argument(help="Two or more models, each as for audit. NAME=MODEL names one.", metavar="MODELS...")
    ],
    data: options.Data,
    *,
    out: options.Out = Path("nullsight-comparison"),
    explainer: options.Explainers = None,
    no_worse: Annotated[
        bool, Option("--no-worse", help="Exit with 1 if a model is clearly worse than the first.")
    ] = False,
    kinds: options.Kinds = None,
    witnesses: options.Witnesses = True,
    config: options.Config = None,
    data_options: DataOptions,
    reference: options.Reference = None,
    rows: options.Rows = None,
    attack_options: AttackOptions,
    model_options: ModelOptions,
    seed: options.Seed = 0,
    workers: options.Workers = 1,
) -> None:
    """Audit several models under one threat, on the same rows. With --label, set accuracy beside the forgeries."""
    sample, specs = parse_rows(rows), _named(models)

    import nullsight as ns
    from nullsight.cli.loading import open_explainer
    from nullsight.reports.base import check_kinds
    from nullsight.reports.terminal import logged_progress

    kinds = check_kinds(kinds) if kinds else None
    modules = {name: model_options.open(spec) for name, spec in specs.items()}
    loaded = [data_options.read(data, module, sample=sample) for module in modules.values()]
    inputs, typical = _all_columns(loaded), None
    if reference is not None:
        typical = _all_columns(
            [
                data_options.read(reference, module, like=own.inputs)
                for module, own in zip(modules.values(), loaded, strict=True)
            ]
        )
    unread = [name for name in loaded[0].unread if name not in column_names(inputs)]
    explainers = {
        name: [
            open_explainer(spec, model=module, reference=inputs if typical is None else typical) for spec in explainer
        ]
        for name, module in modules.items()
        if explainer
    }
    with logged_progress():
        comparison = ns.compare(
            modules,
            inputs,
            labels=loaded[0].labels,
            explainers=explainers,
            goal=attack_options.goal(inputs, unread),
            reference=typical,
            rows=sample,
            seed=seed,
            workers=workers,
            **attack_options.amendments(inputs, unread),
        )
    page = comparison.save(out, witnesses=witnesses)
    notes = (f"• {name}: {note}" for name, own in zip(specs, loaded, strict=True) for note in own.notes)
    print(printable("\n".join([repr(comparison), *notes, f"\nThe full comparison is {page}"])))
    first, *others = specs
    failures = [failure for name in others for failure in comparison.failures(name, than=first, kinds=kinds)]
    if no_worse and failures:
        print(*(f"gate failed: {printable(failure)}" for failure in failures), sep="\n", file=sys.stderr)
        raise Exit(1)
    if no_worse:
        print(printable(f"gate passed: no model is clearly worse than {first}"))


def _named(models: list[str]) -> dict[str, str]:
    """Each model under the name that was given for it, or else under its file's."""
    specs: dict[str, str] = {}
    for given in models:
        name, _, spec = ("", "", given) if Path(given).exists() else given.rpartition("=")
        if (name := name or (Path(spec).stem if Path(spec).exists() else spec)) in specs:
            raise InputError(f"Two models are called {name!r}. Name them, as in old={specs[name]} new={spec}.")
        specs[name] = spec
    if len(specs) < 2:
        raise InputError("compare takes two or more models, and then the data.")
    return specs


def _all_columns(loaded: Sequence[Any]) -> Any:
    """One file's rows as each model reads them, in a table that has the columns of all."""
    inputs = loaded[0].inputs
    for other in loaded[1:] if column_names(inputs) else ():
        inputs = inputs.join(other.inputs[[name for name in column_names(other.inputs) if name not in inputs]])
    return inputs
