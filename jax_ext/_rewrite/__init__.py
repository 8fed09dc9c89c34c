"""`jx.jit`: a small compiler that gives a program's collectives to our ops. See `pipeline.py`."""
