"""Hands the command to its task."""

from importlib import import_module

from bayesnas.errors import UserError
from bayesnas.identify.settings import IdentifyCommand


def run(settings: IdentifyCommand) -> None:
    if settings.dataset.path is not None and not settings.outputs and settings.time is None:
        raise UserError(
            "Name the columns to model, as in 'inputs=[x,y]' 'outputs=[dx,dy]', or for the "
            "rates of states over time 'inputs=[x,y]' time=t."
        )
    import_module(f"bayesnas.identify.{settings.task}.command").run(settings)
