"""C++, with g++."""

from repairgym.sandbox.languages.native import Native

TOOLS = ("g++",)
_CPP = Native("g++", (".cpp", ".cc", ".cxx"), ("-std=c++17", "-O1", "-w"))
program, asserts = _CPP.program, _CPP.asserts
