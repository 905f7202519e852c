"""Changes to code: applying them, writing them as diffs, and dividing them into spans."""
