"""`nullsight repair`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nullsight.cli import options
from nullsight.cli.questions import AttackOptions
from nullsight.cli.subjects import DataOptions, ModelOptions
from nullsight.errors import InputError, printable


def repair(
    model: options.Model,
    data: Annotated[str, Argument(help="Typical rows, such as the training set, in a table file.", metavar="DATA")],
    *,
    out: Annotated[
        Path | None, Option(help="The new model's file. Unset, the old one's name with -repaired.", dir_okay=False)
    ] = None,
    explainer: Annotated[
        list[str] | None,
        Option(help="The one that you serve: ig, tree-shap, … or module:factory. Unset, the usual one."),
    ] = None,
    agreement: Annotated[float, Option(help="The share of decisions that must stay as they are.")] = 0.97,
    monotone: Annotated[
        list[str] | None, Option(help="COLUMN=1 or COLUMN=-1: make a tree model's output only rise, or fall, with it.")
    ] = None,
    config: options.Config = None,
    data_options: DataOptions,
    attack_options: AttackOptions,
    model_options: ModelOptions,
    seed: options.Seed = 0,
) -> None:
    """Write a new model whose explanations are harder to forge. Exit with 1 if no repair helps."""
    directions: dict[Any, Any] = {
        name: {"1": 1, "+1": 1, "-1": -1}.get(sign, sign)
        for name, _, sign in (entry.rpartition("=") for entry in monotone or ())
    }
    if len(explainer or ()) > 1:
        raise InputError("A repair is for one explainer. Pass the one that you serve, with --explainer.")

    import nullsight as ns
    from nullsight.cli.loading import open_explainer
    from nullsight.explainers.registry import default_names
    from nullsight.files.models import names_factory
    from nullsight.files.saving import choose_writer
    from nullsight.request import AuditRequest, resolve_audit

    module = model_options.open(model)
    write, suffix = choose_writer(model, module)
    source = (model_options.weights or Path("model") if names_factory(model) else Path(model)).expanduser()
    out = out or source.with_name(f"{source.stem}-repaired{suffix}")
    if out.exists() and any(Path(path).exists() and out.samefile(path) for path in (source, data)):
        raise InputError(f"--out is {out}, which is an input. Name a new file.")
    if not out.parent.is_dir():
        raise InputError(f"--out is {out}, but there is no folder {out.parent}.")
    loaded = data_options.read(data, module)
    rows, goal = loaded.inputs, attack_options.goal(loaded.inputs, loaded.unread)
    with resolve_audit(
        module, rows, AuditRequest(goal=goal, seed=seed, amendments=attack_options.amendments(rows, loaded.unread))
    ) as setup:
        threat, usual = setup.resolved.threat, default_names(setup.model, setup.x)[0]
    served = open_explainer(explainer[0] if explainer else usual, model=module, reference=rows)
    attempt = ns.attempt_repair(
        module,
        rows,
        served,
        threat,
        goal=goal,
        labels=loaded.labels,
        monotone=directions,
        agreement=agreement,
        seed=seed,
    )
    notes = [*loaded.notes, *[f"No explainer was named, so it is for {usual}."] * (not explainer)]
    print(printable("\n".join([str(attempt), *notes])), file=sys.stderr if attempt.refusal else sys.stdout)
    if attempt.refusal:
        raise Exit(1)
    try:
        write(attempt.model, out)
    except OSError as error:
        raise InputError(f"Could not write {out}: {error}") from error
    print(f"\nThe new model is {printable(str(out))}. Audit it on rows that it has not seen.")
