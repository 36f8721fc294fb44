"""`keepstep drill`: rehearses failures on a config."""
