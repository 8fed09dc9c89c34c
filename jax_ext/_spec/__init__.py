"""What the kernels and the reference share: checks, results, errors and local arithmetic."""
