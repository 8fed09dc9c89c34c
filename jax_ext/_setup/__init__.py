"""What happens outside jit: workspaces, groups, memory, and meeting other processes."""
