"""The models: their operands and options, and how those become a plan."""
