"""`forerun bench`: plain and speculative decoding, interleaved, on the same prompts."""
