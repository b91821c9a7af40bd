"""The HTTP server, its scheduler and the chat page.

`server.py` loads the models and listens. A request passes `guard.py`, and reaches an endpoint in `openai_api.py`,
`nanochat_api.py` or `page_api.py`. That hands it to `scheduler.py`, and sends what comes back with `streaming.py`.
A body is checked by `schemas.py` and `fields.py`, and a mistake is answered by `refusals.py`.
Each device has a `worker.py`, on which the models' continuous batches (`batch.py`) take turns.
"""
