"""One fusion a file. No pass imports another: `pipeline.py` has their order."""
