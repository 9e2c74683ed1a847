"""OpenAI's wire format: request bodies, responses, streams and errors."""
