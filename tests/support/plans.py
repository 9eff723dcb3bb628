"""Plans that place a model as a test wishes."""

from dataclasses import replace


def streaming(plan, layers, slots=2):
    """A resident plan of the host's, with these layers left on the disk."""
    return replace(plan, memory=replace(plan.memory, slots=slots), disk=replace(plan.disk, layers=tuple(layers)))


def caching(plan, size):
    """With only so many bytes of its experts in memory."""
    absent = plan.memory.expert_bytes + plan.disk.expert_bytes - size
    return replace(plan, memory=replace(plan.memory, expert_bytes=size), disk=replace(plan.disk, expert_bytes=absent))
