"""How right, and how quick, answers are."""
