"""What the ops' primitives share: axes, batching, lowering and call sites."""
