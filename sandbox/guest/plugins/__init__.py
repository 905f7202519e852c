"""What runs inside a task's own Python: our pytest harness, its guard, and the tracers."""
