"""What is drawn. Widgets do no slow work: they show what they are given, and post what the user does."""
