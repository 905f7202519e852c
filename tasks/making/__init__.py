"""Makes tasks by injecting bugs, and checks that tasks are sound and fair."""
