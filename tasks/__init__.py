"""Sets of conversations: those that nanochat fine-tunes and evaluates on, and the user's own."""
