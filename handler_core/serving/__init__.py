"""The protocols that clients speak: the endpoint handler, TGI and OpenAI. Only the routes need a web framework."""
