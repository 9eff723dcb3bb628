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


class Unavailable(ModelFault):
    """A device that this machine lacks, or cannot use."""


class Unsupported(ModelFault):
    """A model, an option or a budget that a device cannot serve, although the CPU might."""


class DeviceFull(ModelFault):
    """Too little of a device's own memory is free. Another time there may be enough."""


class GpuTooSmall(DeviceFull, Unsupported):
    """No plan fits."""

    def __init__(self, context: int, needed: int, given: int) -> None:
        super().__init__(
            f"With a context of {context:,}, the model needs {needed / 1e6 + 0.5:.0f}MB on the GPU even when it is "
            f"streamed, and only {given / 1e6:.0f}MB may be used. Raise --gpu-memory, close other programs that use "
            "the GPU, lower --context, or use --device cpu."
        )
