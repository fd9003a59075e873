"""`forerun batch`: a JSONL file of requests, answered in order, here or on Ray."""
