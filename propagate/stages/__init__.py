"""What an operand can be, besides a source's stored codes. One file to a stage."""
