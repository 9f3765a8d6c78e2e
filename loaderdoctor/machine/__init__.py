"""What this machine has: cores, memory, shared memory, GPUs and versions."""
