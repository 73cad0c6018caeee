"""What weight a row gets."""
