"""Agents' recorded episodes. Every form is read into ATIF, from which all else is written."""
