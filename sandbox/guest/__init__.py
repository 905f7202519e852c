"""Source that runs inside the container: the standard library only, Python 3.8 or later.

The runner's modules lie here. In a container there are no folders, so no two files may have the same name.
"""
