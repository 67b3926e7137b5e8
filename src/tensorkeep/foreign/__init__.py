"""Files that other libraries wrote: one module for each format."""
