"""`outlast recall`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from outlast.cli.output import AsJson, say_table
from outlast.local.errors import LocalError, require_local_extra


def recall(
    fixture: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False, help="JSON lines.")] = None,
    model: Annotated[str | None, typer.Option(help="A Pydantic AI model name. The default is scripted.")] = None,
    window: Annotated[int, typer.Option(min=1, max=10_000, help="Messages that an agent keeps.")] = 6,
    as_json: AsJson = False,
) -> None:
    """Measure which ways of remembering keep a fact. It runs on this machine."""
    require_local_extra()
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.models import infer_model

    from outlast.recall import evaluation, offline

    try:
        items = evaluation.read_items((fixture or files("outlast.recall") / "items.jsonl").read_text("utf-8-sig"))
        chosen = infer_model(model or offline.MODEL)
    except (UnicodeDecodeError, UserError, ImportError) as error:
        raise LocalError(str(error)) from None
    results = list(evaluation.evaluate(items, chosen, window))
    rows = ((r.config, r.item, r.result, r.tokens, r.answer) for r in results)
    say_table(results, as_json, "CONFIG ITEM RESULT TOKENS ANSWER", rows)
