"""One module for each kind of test. Each has `run(candidate, tests)`, which returns a result for every test."""
