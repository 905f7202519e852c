"""From verdicts and text to numbers."""
