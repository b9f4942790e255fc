"""Images: finding, decoding, hashing and holding them."""
