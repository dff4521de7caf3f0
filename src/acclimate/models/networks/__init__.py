"""Neural encoders: building them, placing them on a device, and embedding items."""
