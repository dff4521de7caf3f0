"""Reading users' inputs and turning them into arrays."""
