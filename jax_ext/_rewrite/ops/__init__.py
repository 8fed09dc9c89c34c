"""The typed ops that several passes make or read, each with its lowering rule."""
