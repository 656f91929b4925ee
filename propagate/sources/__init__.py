"""Open files and arrays, work out what their codes mean, and notice when they change."""
