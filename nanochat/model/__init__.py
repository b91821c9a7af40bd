"""The network. It knows no objective: the caller says who may see whom."""
