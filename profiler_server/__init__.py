"""The server: it queues work for agents, builds tables from their timings, and answers from them."""
