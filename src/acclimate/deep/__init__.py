"""All that needs torch: networks, the training loop and its methods, and running an encoder."""
