"""`nullsight verify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nullsight.cli.options import Device, Trust, Weights
from nullsight.errors import InputError, printable


def verify(
    report: Annotated[Path, Argument(help="The folder of a saved report.", metavar="DIR")],
    model: Annotated[
        str | None, Argument(help="As for audit. A crosscheck of files has none.", metavar="MODEL")
    ] = None,
    explainer: Annotated[
        list[str] | None, Option(help="module:factory, for each explainer of the report that is your own code.")
    ] = None,
    data: Annotated[
        str | None,
        Option(help="The audited data, or a concept audit's class images, to check proofs and rows against."),
    ] = None,
    label: Annotated[str | None, Option(help="The column of true labels in --data.")] = None,
    text: Annotated[str | None, Option(help="The column of strings in --data, for a model of text.")] = None,
    drop: Annotated[list[str] | None, Option(help="Another column that the audit left out.")] = None,
    reference: Annotated[str | None, Option(help="The reference data, if such a factory takes it.")] = None,
    concept: Annotated[list[Path] | None, Option(help="A concept audit's folder of tokens, for each concept.")] = None,
    negatives: Annotated[Path | None, Option(help="A concept audit's folder of negatives.")] = None,
    weights: Weights = None,
    trust: Trust = False,
    device: Device = None,
) -> None:
    """Check all of a report that can be recomputed. Exits with 1 if anything contradicts it."""
    import nullsight as ns
    from nullsight.cli.concepts import read_examples
    from nullsight.cli.loading import open_explainer, open_model
    from nullsight.files.inputs import MOST_ROWS, read_inputs

    saved = ns.load_report(report)
    if model is None:
        if saved.kind != "crosscheck" or saved.subject["model"] is not None or data is None:
            raise InputError("Pass the model after the report's folder or, for a crosscheck of files, --data.")
        from nullsight.files.vendors import read_headed

        _conclude(ns.verify(report, None, inputs=read_headed(Path(data), [*filter(None, [label]), *(drop or ())])))
        return
    module = open_model(model, weights, device, trust=trust)
    names = getattr(saved, "subject", {}).get("feature_names")
    typical = (
        None if reference is None else read_inputs(reference, module, names=names, most=MOST_ROWS, text=text).inputs
    )
    own = [open_explainer(spec, model=module, reference=typical) for spec in explainer or ()]
    # A long file gives the same sample as it did in the audit.
    most = max(MOST_ROWS, getattr(saved, "subject", {}).get("total", 0))
    if concept or negatives:
        if not (concept and negatives and data):
            raise InputError("To score concepts again, give all of --data, --concept and --negatives.")
        images, tokens, others = read_examples(module, Path(data), concept, negatives)
        result = ns.verify(report, module, inputs=images, concepts=tokens, negatives=others)
    else:
        inputs = (
            None
            if data is None
            else read_inputs(data, module, label=label, drop=drop or (), most=most, text=text).inputs
        )
        result = ns.verify(report, module, inputs=inputs, explainers=own)
    print(
        "This is the audited model."
        if result.same_model
        else "This is not the audited model: its weights or format differ."
    )
    for finding in result.findings:
        outcome = (
            finding.problem or f"{finding.witnesses - len(finding.failed)} of {finding.witnesses} witnesses forge it"
        )
        if not finding.problem and not finding.witnesses:
            outcome = "no witnesses to replay"
        outcome += f"; the proofs for {finding.proofs} rows were repeated" * bool(finding.proofs)
        print(printable(f"{finding.explainer} ({finding.scope}): {outcome}"))
    _conclude(result)


def _conclude(result: Any) -> None:
    for heading, lines in (("Does not hold", result.problems), ("Not checked", result.unchecked)):
        for line in lines:
            print(printable(f"{heading}: {line}."))
    if not result:
        raise Exit(1)
    print("Nothing contradicts the report.")
