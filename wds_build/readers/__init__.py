"""Files to rows: one module for each kind of file."""
