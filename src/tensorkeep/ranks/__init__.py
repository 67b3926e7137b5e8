"""A save by many ranks. Each describes what it holds, rank 0 shares out the writing, and commits when all are done."""
