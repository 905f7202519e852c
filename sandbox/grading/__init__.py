"""From a patched task to its verdict: protecting the tests, running them, and reading their reports."""
