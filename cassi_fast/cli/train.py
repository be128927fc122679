"""``cassi-fast train``. Its flags are made from the fields of `Recipe`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from cassi_fast.training.recipe import PATH_FIELDS, Recipe, read_recipe

from .options import keywords, value_of

MODEL_FLAGS = ("stages", "scaling", "bands", "step", "axis", "offsets", "wavelengths")
PANELS = {"network": "Model", "data": "Data", "epochs": "Optimisation", "precision": "Machine"}


def train(
    out: Annotated[Path, typer.Option(help="The run's folder. A run that is already in it is resumed.")],
    recipe: Annotated[
        Path | None, typer.Argument(help="A TOML file of settings, or fine-tune. Flags override it.")
    ] = None,
    **flags: Any,
) -> None:
    """Train or fine-tune a model. The defaults are the published recipe, with both of LDM-DUN's phases."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    short = [f"{name}={given.pop(name)}" for name in MODEL_FLAGS if name in given]
    model = keywords([*short, *given.pop("model", ())])
    settings = {name: value if name in PATH_FIELDS else value_of(value) for name, value in given.items()}
    chosen = read_recipe(recipe, **settings, model=model)

    from cassi_fast.training import trainer

    try:
        print(f"wrote {trainer.train(chosen, out)}")
    except KeyboardInterrupt:
        print("stopped; the same command resumes the run")
        raise


def _flag(name: str, kind: Any, panel: str, text: str, default: Any = None) -> inspect.Parameter:
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
    names = ("--mask",) if name == "masks" else ()
    option = typer.Option(
        *names,
        help=text,
        metavar="PATH" if name in PATH_FIELDS else "VALUE",
        show_default=False if default in (None, (), {}) else shown,
        rich_help_panel=panel,
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


def _signature() -> inspect.Signature:
    *parameters, _ = inspect.signature(train).parameters.values()
    panel = ""
    for name, field in Recipe.model_fields.items():
        panel = PANELS.get(name, panel)
        kind = list[str] | None if field.default in ((), {}) else str | None
        parameters.append(_flag(name, kind, panel, field.description or "", field.default))
    parameters += (_flag(name, str | None, "Model", f"Short for --model {name}=VALUE.") for name in MODEL_FLAGS)
    return inspect.Signature(parameters)


train.__signature__ = _signature()  # type: ignore[attr-defined]
