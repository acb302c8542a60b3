"""What to say when a feature's packages are not installed."""

import importlib.util


class MissingExtra(ImportError):
    """A feature needs packages that are left out of the base install."""


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in the jaxreturns checkout'


def require_extra(extra: str, feature: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise MissingExtra(f"{feature} needs {', '.join(missing)}. Run {install_command(extra)}.")
