"""`forerun serve`: HTTP around the one loop."""
