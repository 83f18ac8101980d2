"""Import paths that a release had."""
