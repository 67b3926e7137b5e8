"""A reader written from docs/format.md alone. It imports nothing of tensorkeep, and trusts its input."""
