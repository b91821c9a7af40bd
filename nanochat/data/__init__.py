"""Text on its way to the network: import, shards, tokenizer and packing."""
