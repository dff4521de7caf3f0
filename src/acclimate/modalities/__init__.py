"""Everything particular to one kind of data, with a folder for each kind."""
