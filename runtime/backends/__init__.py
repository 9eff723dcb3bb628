"""What runs a model: a folder for each kind of device."""
