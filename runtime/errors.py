"""What the runtime raises. Each message names the cause and the remedy, and is fit to show as it is."""


class ModelFault(Exception):
    """A model that cannot be read, prepared or run."""


class ContextOverflow(ModelFault):
    """More tokens than the context holds."""
