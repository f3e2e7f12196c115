"""Running an encoder quickly over many images or texts: decoding, threads and precision."""
