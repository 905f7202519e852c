"""Programmers' submission histories, from a log to pairs of a rejected and an accepted program."""
