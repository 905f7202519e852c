"""Makes tasks from a user's own pytest repository: from its history, or by injecting bugs."""
