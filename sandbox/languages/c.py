"""C, with gcc."""

from repairgym.sandbox.languages.native import Native

TOOLS = ("gcc",)
_C = Native("gcc", (".c",), ("-O1", "-w", "-lm"))
program, asserts = _C.program, _C.asserts
