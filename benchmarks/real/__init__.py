"""People's questions over whole folders of real documents."""
