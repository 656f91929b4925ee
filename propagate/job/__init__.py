"""Put a job together, keep it as a recipe, and build it again from that."""
