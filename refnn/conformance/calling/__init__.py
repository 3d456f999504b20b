"""Load a backend and call it, behind a guard that turns its misbehaviour into findings."""
