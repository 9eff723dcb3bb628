"""Models and measures that several subjects use."""
