"""Starts and stops Ray on this machine."""
