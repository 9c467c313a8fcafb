"""Find the user's harness by name."""

import importlib

from outlast.harness import Harness, manifest_of


class BadApp(Exception):
    pass


def load_harness(app: str) -> Harness:
    """`app` is `module:name`. An error inside the user's module is left as it is."""
    module_name, _, name = app.partition(":")
    if not (name.isidentifier() and all(part.isidentifier() for part in module_name.split("."))):
        raise BadApp(f"{app!r} is not MODULE:HARNESS, such as 'app:harness'.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            raise BadApp(f"There is no module {module_name!r} to take {name!r} from.") from None
        raise
    if not hasattr(module, name):
        raise BadApp(f"Module {module_name!r} has no {name!r}.")
    harness = getattr(module, name)
    if not isinstance(harness, Harness):
        raise BadApp(f"{app!r} is of type {type(harness).__name__}, not an outlast.Harness.")
    if not manifest_of(harness).kinds:
        raise BadApp(f"{app!r} has no agents. Call `{name}.add(agent)`.")
    return harness
