"""Front ends for other systems. Each is imported by its own name, and imports its system only then."""
