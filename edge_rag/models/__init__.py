"""From the names of models to their files: choosing, finding, downloading and deleting them."""
