"""ARCHead: an output head of about four bits a weight, which is multiplied without being unpacked."""
