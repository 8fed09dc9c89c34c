"""The graph that the passes edit, and how it is read, printed and verified."""
