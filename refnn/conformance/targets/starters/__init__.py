"""The backends that `refnn new` writes, one for each built-in target."""
