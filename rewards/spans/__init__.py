"""Credit for the parts of a patch, and where in a reply each part was written."""
