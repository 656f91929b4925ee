"""The CPU back end: explicit vector LLVM IR, compiled for the host."""
