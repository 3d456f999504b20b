"""From failed cases to findings: shrink them, and name their cause."""
