"""Everything that differs between predicting a class and predicting a number."""
