"""Each setting of a call and of a load, declared once."""
