"""nanochat, with a choice of training objective: autoregressive or masked diffusion."""
