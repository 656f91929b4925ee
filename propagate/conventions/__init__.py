"""What CF's and the products' tags mean, with no I/O."""
