"""Point clouds in LAS, LAZ and COPC files."""
