"""What a job can do. Each operation has its checks, its kernel and its reference together."""
