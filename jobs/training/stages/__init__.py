"""The kinds of stage that a recipe can have, and what each does."""
