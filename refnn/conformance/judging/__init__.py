"""Whether a result is right: the reference, its rounding noise, and the tests against both."""
