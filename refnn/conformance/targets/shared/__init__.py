"""What all targets share: properties, families of values, and the making of deviations."""
