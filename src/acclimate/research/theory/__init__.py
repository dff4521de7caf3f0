"""The two papers' Gaussian models, solved with NumPy and SciPy. `acclimate.theory` exports them."""
