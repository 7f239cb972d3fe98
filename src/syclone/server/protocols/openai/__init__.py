"""The OpenAI API: chat completions, text completions, embeddings and the model list."""
