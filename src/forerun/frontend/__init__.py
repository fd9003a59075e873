"""Takes requests from threads and from asyncio: a prompt into tokens, and tokens into pieces."""
