"""Write results so that a file appears only when it is whole and verified."""
