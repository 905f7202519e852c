"""What the syntax of source files tells: their functions, their imports and what a change can affect."""
