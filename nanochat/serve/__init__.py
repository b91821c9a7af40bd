"""Using a trained model: chat turns, the calculator, the terminal and the web server."""
