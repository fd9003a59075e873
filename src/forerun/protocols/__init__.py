"""OpenAI's requests and responses, as plain JSON. The server and `batch` share them."""
