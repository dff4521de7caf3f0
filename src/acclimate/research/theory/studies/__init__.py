"""The studies behind `acclimate theory`. Each returns a table and a description of its figure."""
