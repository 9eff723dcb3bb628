"""What the runtime raises. Each message names the cause and the remedy, and is fit to show as it is."""


class ModelFault(Exception):
    """A model that cannot be read, prepared or run."""


class UnsupportedModel(ModelFault):
    """A sound model that needs a `feature` which the native engine lacks."""

    def __init__(self, message: str, feature: str = "an unusual shape") -> None:
        super().__init__(message)
        self.feature = feature


class ContextOverflow(ModelFault):
    """More tokens than the context holds."""


class InputFault(ValueError):
    """An option or a request that cannot be used, whatever the model's files hold."""


class Cancelled(Exception):
    """Ends work that has no partial result. A progress callback may raise it too."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputFault(complaint)
