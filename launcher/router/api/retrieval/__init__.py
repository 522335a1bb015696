"""OpenAI's route for embeddings, and Cohere's and Jina's for reranking."""
